//! tokio under another name. Depend on it as `tokio`, and your code needs no change:
//!
//! ```toml
//! [dependencies]
//! tokio = { package = "crashlab-tokio", version = "0.1", features = ["full"] }
//!
//! [dev-dependencies]
//! tokio = { package = "crashlab-tokio", version = "0.1", features = ["simulated"] }
//! ```
//!
//! Without the feature `simulated`, it exports tokio and has no code of its own. With it, tasks, files and
//! TCP sockets belong to the simulated node whose code makes them. Outside a simulation they are still real.

pub use tokio::*;

#[cfg(feature = "simulated")]
pub use task::spawn;

/// Files, on the node's disk.
#[cfg(feature = "simulated")]
pub mod fs {
    pub use crashlab_sim::facade::fs::{
        DirEntry, File, FileType, Metadata, OpenOptions, ReadDir, copy, create_dir, create_dir_all,
        metadata, read, read_dir, read_to_string, remove_dir, remove_dir_all, remove_file, rename,
        try_exists, write,
    };
    pub use tokio::fs::*;
}

/// TCP, between nodes.
#[cfg(feature = "simulated")]
pub mod net {
    pub use crashlab_sim::facade::net::{TcpListener, TcpStream, ToSocketAddrs, lookup_host, tcp};
    pub use tokio::net::*;
}

/// Signals, which never come in a simulation.
#[cfg(feature = "simulated")]
pub mod signal {
    pub use crashlab_sim::facade::signal::ctrl_c;

    /// Those of Unix.
    pub mod unix {
        pub use crashlab_sim::facade::signal::{Signal, signal};
        pub use tokio::signal::unix::SignalKind;
    }
}

/// Tasks, in an order that the seed chooses.
#[cfg(feature = "simulated")]
pub mod task {
    pub use crashlab_sim::facade::task::{JoinSet, block_in_place, spawn, spawn_blocking};
    pub use tokio::task::*;
}
