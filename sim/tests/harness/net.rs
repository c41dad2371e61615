//! What the network's contract cannot show: how a peer's death looks.

use std::io::ErrorKind;
use std::time::Duration;

use crashlab_env::{Connection, Env, Listener, Net};
use crashlab_sim::disk::Survival;
use crashlab_sim::{Node, Script, SimEnv, World};

const SECOND: Duration = Duration::from_secs(1);

async fn connected(world: &World) -> (Node, impl Connection + use<>) {
    let node = world.node("server");
    let serve = |env: SimEnv| async move {
        let _connection = env.net().listen("server:1").await.unwrap().accept().await;
        std::future::pending::<()>().await;
    };
    let running = node.clone();
    world.spawn(async move { running.run(serve).await }).detach();
    world.sleep(SECOND).await;
    let connection = world.env().net().connect("server:1").await.unwrap();
    world.sleep(SECOND).await;
    (node, connection)
}

#[test]
fn a_killed_process_closes_its_connections() {
    let story = |world: World| async move {
        let (node, connection) = connected(&world).await;
        node.kill();
        connection.receive().await.unwrap()
    };
    assert_eq!(Script::new(0).run(story), Ok(None));
}

#[test]
fn after_a_power_loss_a_connection_looks_open_until_it_is_used() {
    let story = |world: World| async move {
        let (node, connection) = connected(&world).await;
        node.power_loss(&Survival::Nothing);
        assert!(world.env().timeout(100 * SECOND, connection.receive()).await.is_err());
        connection.send("hello".into()).await.unwrap_err().kind()
    };
    assert_eq!(Script::new(0).run(story), Ok(ErrorKind::ConnectionReset));
}
