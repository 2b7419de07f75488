//! Text that came from outside, made safe to show.

use std::{
    io::{self, Write},
    time::Duration,
};

/// Escapes control characters, so that the text stays on one line and cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// "1 pod", "2 pods".
pub fn counted(count: impl ToString, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// "a, b, c and 4 more".
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    first_of(3, names)
}

pub fn first_of(most: usize, names: &[impl AsRef<str>]) -> String {
    let shown = names
        .iter()
        .take(most)
        .map(AsRef::as_ref)
        .collect::<Vec<_>>()
        .join(", ");
    if names.len() > most {
        format!("{shown} and {} more", names.len() - most)
    } else {
        shown
    }
}

/// Checks the name of a namespace, node or workload before it goes into a selector. It is also a clap parser.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |letter: char| {
        letter.is_ascii_lowercase() || letter.is_ascii_digit() || "-.".contains(letter)
    };
    if text.len() > 253 {
        Err("a name has at most 253 characters")
    } else if text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(is_allowed)
    {
        Ok(text.to_owned())
    } else {
        Err("a name has only lower-case letters, digits, '-' and '.'")
    }
}

/// A clap parser that also takes "node/NAME", as `kubectl get -o name` prints it.
pub fn node_name(text: &str) -> Result<String, &'static str> {
    object_name(text.strip_prefix("node/").unwrap_or(text))
}

/// A clap parser for a time limit. As in kubectl, a bare number is in seconds, and 0 is no limit.
pub fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    let limit = text
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(text))?;
    Ok(if limit.is_zero() {
        Duration::MAX
    } else {
        limit
    })
}

/// Writes to standard output. A reader that has gone, as with `| head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Seeded strings glued from `pieces` and stray characters, for the parsers' property tests.
    pub fn jumbles(pieces: &[&str]) -> impl Iterator<Item = String> {
        let mut rng = fastrand::Rng::with_seed(7);
        (0..5000).map(move |_| {
            let mut piece = || match rng.u8(..12) {
                0 => rng.char(..).to_string(),
                1 => rng.char('\0'..='~').to_string(),
                _ => pieces[rng.usize(..pieces.len())].to_owned(),
            };
            let glued: Vec<String> = (0..12).map(|_| piece()).collect();
            glued[..rng.usize(..=12)].concat()
        })
    }

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(printable("a\n\u{1b}[31mé"), "a\\n\\u{1b}[31mé");
    }
}
