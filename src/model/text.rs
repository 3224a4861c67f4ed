//! Keeps text from outside inert in logs, terminals and patches.

pub const MAX_CHARS: usize = 600;

/// One line of bounded length, with control and invisible characters written as escapes.
pub fn printable(text: &str) -> String {
    let mut line = String::new();
    for (count, c) in text.trim().chars().enumerate() {
        match c {
            _ if count == MAX_CHARS => return line + "...",
            '"' | '\'' | '\\' => line.push(c),
            _ => line.extend(c.escape_debug()),
        }
    }
    line
}

/// Whether it has nothing that `printable` would escape.
pub fn is_inert(text: &str) -> bool {
    text.chars().all(|c| matches!(c, '"' | '\'' | '\\') || c.escape_debug().len() == 1)
}

/// Cut to `most` characters, with an ellipsis as the last.
pub fn shortened(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        return text.into();
    }
    text.chars().take(most.saturating_sub(1)).chain(['…']).collect()
}

/// An error and its causes as one line.
pub fn error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut line = String::new();
    for cause in std::iter::successors(Some(error), |error| error.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = if line.is_empty() { cause } else { format!("{line}: {cause}") };
        }
    }
    printable(&line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_would_steer_a_terminal_or_forge_a_log_line() {
        assert_eq!(printable("a\u{1b}[31m\nb\u{202e}é\"\\"), r#"a\u{1b}[31m\nb\u{202e}é"\"#);
    }

    #[test]
    fn cuts_long_text_between_characters() {
        assert_eq!(printable(&"é".repeat(9_000)), "é".repeat(MAX_CHARS) + "...");
    }
}
