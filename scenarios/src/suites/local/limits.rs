//! Takes a running installation to both sides of the limits that the manual states, and holds its own
//! stores to the contracts of their traits.

use crashlab_core::binlog::{Edit, Statement};
use crashlab_core::capture::FeedName;
use crashlab_core::change::ColumnType::{Datetime, Decimal, Int, Json, Varbinary, Varchar};
use crashlab_core::change::{Column, ColumnType, Value};
use crashlab_core::meta::LocalMeta;
use crashlab_core::pipeline::{FeedSpec, create_feed};
use crashlab_core::server::Remote;
use crashlab_core::store::DirStore;
use crashlab_env::meta_store::{Compare, MetaError, MetaStore, Txn, Write};
use crashlab_env::{Limit, contract};

use super::running::{Running, Stop};
use crate::checkers::no_phantom::check_taken;
use crate::checkers::unexplained;
use crate::prelude::*;

const NODE: NodeId = NodeId(1);
/// A seed can lower this limit of the meta store below what the contract's watches need.
const HISTORY: Limit = Limit::new("meta-history", 1_000, 1);
const TRANSACTION_SIZE_MAX: usize = 16 << 20;

impl Running {
    pub async fn try_limits(self, keys: Vec<i64>) -> Result<(), Stop> {
        self.try_tables().await?;
        self.try_changefeeds().await?;
        self.try_stores().await?;
        self.check_sink(&keys).await?;
        Ok(self.try_retiring().await?)
    }

    /// What is taken is dropped again, once the changefeed has had to follow it.
    async fn try_tables(&self) -> Verdict {
        let keys = |kinds: &[ColumnType]| {
            Vec::from_iter(
                kinds.iter().zip(0..).map(|(kind, n)| Column::key(format!("k{n}"), *kind)),
            )
        };
        let beside_key = |column| vec![Column::key("id", Int), column];
        let many = |count: usize| {
            let others = (1..count).map(|n| Column::new(format!("c{n}"), Int));
            Vec::from_iter(keys(&[Int]).into_iter().chain(others))
        };
        let tables = [
            ("a key of 768 characters", keys(&[Varchar(768)]), true),
            ("a key of 769 characters", keys(&[Varchar(769)]), false),
            ("a key of 3,072 bytes", keys(&[Varbinary(3_053), Decimal(20, 0), Datetime(0)]), true),
            ("a key of 3,073 bytes", keys(&[Varbinary(3_054), Decimal(20, 0), Datetime(0)]), false),
            ("a key of 16 columns", keys(&[Int; 16]), true),
            ("a key of 17 columns", keys(&[Int; 17]), false),
            ("a json key", keys(&[Json]), false),
            ("a scale of 30", beside_key(Column::new("d", Decimal(40, 30))), true),
            ("a scale of 31", beside_key(Column::new("d", Decimal(40, 31))), false),
            ("names that differ in case", beside_key(Column::new("ID", Int)), false),
            ("a name of 64 bytes", beside_key(Column::new("c".repeat(64), Int)), true),
            ("an empty name", beside_key(Column::new("", Int)), false),
            ("1,024 columns", many(1_024), true),
        ];
        let name = TableName::new("shop", "limits");
        let alter = async |statement| self.source.alter(&statement).await.map(drop);
        for (what, columns, is_valid) in tables {
            let created = alter(Statement::CreateTable(name.clone(), columns, vec![NODE])).await;
            check_taken(what, created, is_valid.then_some(()))?;
            if is_valid {
                alter(Statement::DropTable(name.clone())).await.map_err(unexplained)?;
            }
        }

        let columns = beside_key(Column::new("v", Varchar(9)));
        alter(Statement::CreateTable(name.clone(), columns, vec![NODE]))
            .await
            .map_err(unexplained)?;
        for (what, statement) in [
            (
                "an added column that differs in case",
                Statement::AddColumn(name.clone(), Column::new("V", Int)),
            ),
            (
                "an added scale of 31",
                Statement::AddColumn(name.clone(), Column::new("d", Decimal(40, 31))),
            ),
            ("dropping the key", Statement::DropColumn(name.clone(), "id".to_owned())),
            ("dropping an unknown column", Statement::DropColumn(name.clone(), "w".to_owned())),
            ("a rename to itself", Statement::RenameTable(name.clone(), name.clone())),
        ] {
            check_taken(what, alter(statement).await, None)?;
        }
        let text = Value::Text("x".repeat(TRANSACTION_SIZE_MAX / 1_024).into());
        for (rows, is_valid) in [(1_024, true), (1_025, false)] {
            let edits = (0..rows).map(|key| Edit::Put(vec![Value::Int(key), text.clone()]));
            let split = self.source.split(&name, edits.collect()).await.map(drop);
            check_taken(
                format_args!("splitting {rows} rows of 16 KiB"),
                split,
                is_valid.then_some(()),
            )?;
        }
        alter(Statement::DropTable(name)).await.map_err(unexplained)
    }

    async fn try_changefeeds(&self) -> Verdict {
        let now = self.source.timestamp().await.map_err(unexplained)?;
        let with = |change: &dyn Fn(&mut FeedSpec)| {
            let mut spec = FeedSpec::new("local://refused");
            change(&mut spec);
            spec
        };
        for (what, name, spec) in [
            ("a name that is taken", "default", with(&|_| {})),
            ("a filter with no database", "new", with(&|spec| spec.tables = vec!["t1".into()])),
            ("a filter that is no pattern", "new", with(&|spec| spec.tables = vec!["a.[".into()])),
            ("a target in the past", "new", with(&|spec| spec.target_ts = Some(now.previous()))),
            ("a start in the future", "new", with(&|spec| spec.start_ts = Some(Ts::MAX))),
        ] {
            let name = FeedName::new(name).map_err(unexplained)?;
            check_taken(
                what,
                create_feed(&self.source, &self.admin, &name, &spec).await.map(drop),
                None,
            )?;
        }
        Ok(())
    }

    async fn try_stores(&self) -> Verdict {
        let env = &self.env;
        let meta = LocalMeta::open(env.clone().into(), "other-meta".into()).await;
        if env.limit(HISTORY) == HISTORY.usual() {
            contract::meta_store(env, &meta.map_err(unexplained)?).await;
        }
        let objects = DirStore::open(env.clone().into(), "other-objects".into()).await;
        contract::object_store(&objects.map_err(unexplained)?).await;

        let remote = Remote::new(env.clone().into(), format!("{}:7000", env.node_name()));
        let put_if = |compares| {
            remote
                .commit(Txn { compares, writes: vec![Write::Put("own".into(), "1".into(), None)] })
        };
        let revision = put_if(Vec::new()).await.map_err(unexplained)?;
        let unchanged = || vec![Compare::Modified("own".into(), revision)];
        check_taken(
            "a put on the revision of the last",
            put_if(unchanged()).await.map(drop),
            Some(()),
        )?;
        let has_failed = put_if(unchanged()).await == Err(MetaError::CompareFailed);
        check_taken("a put on an older revision", Ok::<_, MetaError>(has_failed), Some(true))
    }

    async fn try_retiring(&self) -> Verdict {
        let retention =
            self.source.registrations().await.map(|mut all| all.remove(&NODE)?.retention());
        check_taken("the default retention", retention, Some(Some(Duration::from_secs(86_400))))?;
        check_taken("retiring an unknown node", self.source.retire(NodeId(2)).await, None)?;
        for table in self.source.catalog().await.map_err(unexplained)?.tables(Ts::MAX) {
            check_taken("retiring a node with a table", self.source.retire(NODE).await, None)?;
            let removal = Statement::DropTable(table.schema.name.clone());
            self.source.alter(&removal).await.map_err(unexplained)?;
        }
        check_taken("retiring an empty node", self.source.retire(NODE).await, Some(()))?;
        check_taken("the nodes that are left", self.source.nodes().await, Some(Vec::new()))
    }
}
