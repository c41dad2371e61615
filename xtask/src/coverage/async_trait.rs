//! Makes the bodies of `#[async_trait]` methods visible to coverage.
//!
//! The compiler puts no counters in the async block that the macro writes, so those lines would be
//! neither run nor missed. It does count an async block that the source itself holds.

/// Wraps each such body in an async block. Every line keeps its number. It relies on rustfmt's
/// layout: a signature ends its line with a brace, and a body ends at the signature's indentation.
pub(super) fn expose_bodies(source: &str) -> String {
    let mut text = String::new();
    let (mut item_indent, mut body_indent, mut signature) = (None, None, None);
    for line in source.lines() {
        let code = line.trim_start();
        let indent = line.len() - code.len();
        text += line;
        if body_indent.is_some() {
            if body_indent == Some(indent) && code == "}" {
                text += ".await }";
                body_indent = None;
            }
        } else if code.starts_with("#[async_trait") {
            item_indent = Some(indent);
        } else if item_indent == Some(indent) && code.ends_with('}') {
            item_indent = None;
        } else if item_indent.is_some() && code.starts_with("async fn ") {
            signature = Some((indent, String::new()));
        }
        if let Some((indent, so_far)) = signature.take() {
            let so_far = format!("{so_far} {code}");
            if code.ends_with('{') {
                // The dead `return` gives the block its type, which `?` and coercions need.
                let returned = return_type(&so_far);
                text += &format!(
                    " async move {{ if let Some(it) = None::<{returned}> {{ return it; }}"
                );
                body_indent = Some(indent);
            } else if !code.ends_with([';', '}']) {
                signature = Some((indent, so_far));
            }
        }
        text.push('\n');
    }
    text
}

fn return_type(signature: &str) -> &str {
    let is_outside_parentheses =
        |before: &str| before.matches('(').count() == before.matches(')').count();
    let mut arrows = signature.match_indices("->").map(|(at, _)| signature.split_at(at));
    arrows.find(|(before, _)| is_outside_parentheses(before)).map_or("()", |(_, after)| {
        let returned = after.split_once(" where ").map_or(after, |(returned, _)| returned);
        returned.trim_start_matches("->").trim_end_matches('{').trim()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bodies_under_the_attribute_are_wrapped() {
        let source = "\
#[async_trait]
trait Store {
    async fn declared(&self);
    async fn get(
        &self,
    ) -> Result<(), Error> {
        Ok(())
    }
}
async fn free() {
}
";
        let expected = source
            .replace(
                "Error> {",
                "Error> { async move { if let Some(it) = None::<Result<(), Error>> { return it; }",
            )
            .replace("\n    }\n", "\n    }.await }\n");
        assert_eq!(expose_bodies(source), expected);
    }

    #[test]
    fn the_return_type_follows_the_parameters() {
        assert_eq!(return_type("async fn f(g: fn() -> u8) {"), "()");
        assert_eq!(return_type("async fn f<T>(g: fn() -> u8) -> T where T: Send, {"), "T");
    }
}
