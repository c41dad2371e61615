//! Follows docs/tutorial.md in an empty folder, as a newcomer would, with no compiler flags.
//!
//! Each fenced block is a step: `sh` is run, `rust` becomes the test, `diff` edits the test, and
//! `console` is what a failing `cargo test` must print.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::{process, read, root, write};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The repository's URL, which stands for `URL` in the tutorial
    git_url: String,
    /// An empty folder to work in
    empty_dir: PathBuf,
}

#[derive(Debug, PartialEq)]
struct Block<'a> {
    language: &'a str,
    text: String,
}

fn blocks(page: &str) -> Result<Vec<Block<'_>>> {
    let (mut blocks, mut open) = (Vec::new(), None);
    for line in page.split_inclusive('\n') {
        match (line.strip_prefix("```"), &mut open) {
            (Some(language), None) => {
                open = Some(Block { language: language.trim(), text: String::new() })
            }
            (Some(_), Some(_)) => blocks.extend(open.take()),
            (None, Some(block)) => block.text += line,
            (None, None) => {}
        }
    }
    ensure!(open.is_none(), "the tutorial's last code block is not closed");
    Ok(blocks)
}

/// Applies a diff of two lines: one of context, and one to add after it.
fn apply(diff: &str, source: &str) -> Result<String> {
    let lines = diff.strip_prefix(' ').and_then(|diff| diff.split_once("\n+"));
    let Some((context, added)) = lines.filter(|_| diff.lines().count() == 2) else {
        bail!("a diff must be one line of context and one added line:\n{diff}");
    };
    let context = format!("{context}\n");
    ensure!(source.contains(&context), "the test has no line {context:?}");
    Ok(source.replace(&context, &format!("{context}{added}")))
}

/// Returns whether the tests passed, and all that they printed.
fn cargo_test(package: &Path) -> Result<(bool, String)> {
    let ran = process::output(
        Command::new("cargo").arg("test").current_dir(package).env("RUSTFLAGS", ""),
    )?;
    Ok((
        ran.status.success(),
        String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned(),
    ))
}

pub(crate) fn run(Args { git_url, empty_dir }: &Args) -> Result<()> {
    let package = empty_dir.join("settings");
    let test = package.join("tests/settings.rs");
    for Block { language, text } in blocks(&read(&root().join("docs/tutorial.md"))?)? {
        match language {
            "sh" => process::succeed(
                Command::new("sh")
                    .args(["-ec", &text.replace("URL", "\"$0\""), git_url])
                    .current_dir(empty_dir)
                    .env("RUSTFLAGS", ""),
            )?,
            "rust" => write(&test, text)?,
            "diff" => write(&test, apply(&text, &read(&test)?)?)?,
            "console" => {
                let expected = text.strip_prefix("$ cargo test\n").unwrap_or(&text);
                let (passed, output) = cargo_test(&package)?;
                ensure!(
                    !passed && output.contains(expected),
                    "`cargo test` should fail with:\n{expected}\nbut it printed:\n{output}"
                );
                let report = package.join("reports/settings/index.html");
                report.metadata().with_context(|| format!("no report at {}", report.display()))?;
            }
            _ => {}
        }
    }
    let (passed, output) = cargo_test(&package)?;
    ensure!(passed, "the finished test fails:\n{output}");
    let example = "examples/tutorial/tests/settings.rs";
    ensure!(
        read(&test)? == read(&root().join(example))?,
        "the finished test differs from {example}"
    );
    println!("the tutorial works");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fenced_blocks_come_in_order() {
        let found = blocks("Text\n```sh\na\n\nb\n```\nMore `text`\n```diff\n c\n```\n").unwrap();
        let block = |language, text: &str| Block { language, text: text.to_owned() };
        assert_eq!(found, [block("sh", "a\n\nb\n"), block("diff", " c\n")]);
        assert!(blocks("```sh\na\n").is_err());
    }

    #[test]
    fn a_diff_adds_its_line_after_its_context() {
        assert_eq!(apply("   a;\n+  b;\n", "{\n  a;\n}\n").unwrap(), "{\n  a;\n  b;\n}\n");
        for diff in [" absent\n+b\n", " a\n-b\n", " a\n+b\n+c\n", ""] {
            assert!(apply(diff, "a\n").is_err(), "{diff:?}");
        }
    }
}
