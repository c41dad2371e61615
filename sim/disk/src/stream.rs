//! A file as a stream, at a position that its handle keeps.

use std::fmt;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};

use super::DiskFile;

/// As for `std::fs::File`, a shared reference will do.
macro_rules! streams {
    ($($file:ty),*) => {$(
        impl Read for $file {
            #[track_caller]
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                let mut position = self.position.lock();
                let bytes = self.read_at(*position, buffer.len())?;
                buffer[..bytes.len()].copy_from_slice(&bytes);
                *position += bytes.len() as u64;
                Ok(bytes.len())
            }
        }

        // The provided methods are written out, so that a cause names the caller's line.
        impl Write for $file {
            #[track_caller]
            fn write(&mut self, data: &[u8]) -> io::Result<usize> {
                let mut position = self.position.lock();
                let count = self.write_at(*position, data)?;
                *position += count as u64;
                Ok(count)
            }

            #[track_caller]
            fn write_all(&mut self, mut data: &[u8]) -> io::Result<()> {
                while !data.is_empty() {
                    data = &data[self.write(data)?..];
                }
                Ok(())
            }

            #[track_caller]
            fn write_fmt(&mut self, text: fmt::Arguments<'_>) -> io::Result<()> {
                // One write for each piece, as on a real file.
                let mut pieces = Pieces(Vec::new());
                fmt::write(&mut pieces, text).map_err(io::Error::other)?;
                for piece in pieces.0 {
                    self.write_all(piece.as_bytes())?;
                }
                Ok(())
            }

            /// Does nothing, as on a real file. Only [`DiskFile::sync`] makes data durable.
            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }

        impl Seek for $file {
            #[track_caller]
            fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
                let mut position = self.position.lock();
                let (base, offset) = match to {
                    SeekFrom::Start(offset) => (offset, 0),
                    SeekFrom::Current(offset) => (*position, offset),
                    SeekFrom::End(offset) => (self.size()?, offset),
                };
                *position = base.checked_add_signed(offset).ok_or(ErrorKind::InvalidInput)?;
                Ok(*position)
            }
        }
    )*};
}

streams!(DiskFile, &DiskFile);

struct Pieces(Vec<String>);

impl fmt::Write for Pieces {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        self.0.push(piece.to_owned());
        Ok(())
    }
}
