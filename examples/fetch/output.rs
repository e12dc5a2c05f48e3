//! Where a body goes: to stdout, or to a file that appears only once it is whole.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::pin::Pin;

use tempfile::TempPath;
use tokio::io::{AsyncWrite, AsyncWriteExt};

pub struct Output {
    writer: Pin<Box<dyn AsyncWrite>>,
    /// The file that is being written, which is removed when this is dropped, and its final name.
    rename: Option<(TempPath, PathBuf)>,
}

impl Output {
    pub fn stdout() -> Self {
        let (writer, rename) = (Box::pin(tokio::io::stdout()), None);
        Self { writer, rename }
    }

    pub fn file(path: &Path) -> io::Result<Self> {
        let names = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];
        let is_descriptor = names.iter().any(|name| path.starts_with(name));
        let (file, rename) = match fs::metadata(path) {
            // A device or a pipe must not be replaced, nor the file that `/dev/stdout` leads to.
            Ok(found) if !found.is_file() || is_descriptor => {
                (File::options().append(true).open(path)?, None)
            }
            found => {
                let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
                let mut name = tempfile::Builder::new();
                let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
                let part = name
                    .suffix(".part")
                    .make_in(folder, |path| File::create_new(path))?;
                let (file, part) = part.into_parts();
                found.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
                (file, Some((part, path)))
            }
        };
        let writer = Box::pin(tokio::fs::File::from_std(file));
        Ok(Self { writer, rename })
    }

    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes).await?;
        // A file is read only once it is whole, and any other reader is waiting now.
        if self.rename.is_none() {
            self.writer.flush().await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> io::Result<()> {
        self.writer.flush().await?;
        (self.rename).map_or(Ok(()), |(part, path)| Ok(part.persist(path)?))
    }
}
