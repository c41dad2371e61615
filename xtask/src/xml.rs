//! Checks that a file, such as a campaign's `junit.xml`, is well-formed XML.

use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file to check
    file: PathBuf,
}

pub(crate) fn run(Args { file }: &Args) -> Result<()> {
    roxmltree::Document::parse(&crate::read(file)?)
        .map(drop)
        .with_context(|| format!("{} is not well-formed XML", file.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_well_formed_xml_passes() {
        let scratch = tempfile::tempdir().unwrap();
        let args = Args { file: scratch.path().join("junit.xml") };
        for (text, passes) in [
            ("<?xml version=\"1.0\"?><a b=\"&lt;\"/>", true),
            ("<a><b></a>", false),
            ("<a>x & y</a>", false),
            ("<a>\u{1b}</a>", false),
            ("", false),
        ] {
            std::fs::write(&args.file, text).unwrap();
            assert_eq!(run(&args).is_ok(), passes, "{text:?}");
        }
    }
}
