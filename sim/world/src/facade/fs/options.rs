//! How a file is opened.

use std::io::{self, ErrorKind};
use std::path::Path;

use crashlab_env::OpenMode;

use super::{File, Open, call, owned};

#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    pub(super) read: bool,
    pub(super) write: bool,
    pub(super) append: bool,
    pub(super) truncate: bool,
    create: bool,
    create_new: bool,
    permissions: Option<u32>,
}

macro_rules! setters {
    ($($name:ident),*) => {$(
        pub fn $name(&mut self, $name: bool) -> &mut Self {
            self.$name = $name;
            self
        }
    )*};
}

impl OpenOptions {
    pub fn new() -> Self {
        Self::default()
    }

    setters!(read, write, append, truncate, create, create_new);

    /// The simulated disk ignores it.
    pub fn mode(&mut self, mode: u32) -> &mut Self {
        self.permissions = Some(mode);
        self
    }

    #[track_caller]
    pub fn open<P: AsRef<Path>>(&self, path: P) -> impl Future<Output = io::Result<File>> + use<P> {
        call(
            (self.clone(), owned(path)),
            |(options, path)| async move { options.real().open(path).await.map(File::from) },
            |fs, site, (options, path)| async move {
                Open::new(fs, site, path, &options).await.map(File::simulated)
            },
        )
    }

    fn real(&self) -> tokio::fs::OpenOptions {
        let mut real = tokio::fs::OpenOptions::new();
        real.read(self.read).write(self.write).append(self.append);
        real.truncate(self.truncate).create(self.create).create_new(self.create_new);
        self.permissions.into_iter().for_each(|mode| _ = real.mode(mode));
        real
    }

    /// Refuses the combinations that `std` does.
    pub(super) fn open_mode(&self) -> io::Result<OpenMode> {
        let refuse = |why: &str| Err(io::Error::new(ErrorKind::InvalidInput, why));
        match *self {
            Self {
                read: true,
                write: false,
                append: false,
                truncate: false,
                create: false,
                create_new: false,
                ..
            } => Ok(OpenMode::Read),
            Self { write: false, append: false, .. } => {
                refuse("these options need write or append access")
            }
            Self { create_new: true, .. } => Ok(OpenMode::CreateNew),
            Self { append: true, truncate: true, .. } => {
                refuse("a file cannot be both appended to and truncated")
            }
            Self { create: true, truncate: true, .. } => Ok(OpenMode::Truncate),
            Self { create: true, .. } => Ok(OpenMode::Create),
            _ => Ok(OpenMode::Write),
        }
    }
}
