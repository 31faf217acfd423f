//! systemd's syntax for unit files and environment files. Every character remembers its place in
//! the file, so that an edit can leave all other bytes unchanged.

use std::ops::Range;

/// Text without its quotes and escapes.
#[derive(Debug, Clone, Default)]
pub struct Text {
    characters: Vec<(char, Range<usize>)>,
    /// Where it is written, with its quotes.
    pub span: Range<usize>,
}

#[derive(Debug, Clone)]
pub struct Assignment {
    pub name: String,
    pub value: Text,
    /// Its lines, with the last line break.
    pub lines: Range<usize>,
}

impl Text {
    pub fn string(&self) -> String {
        self.characters.iter().map(|(c, _)| c).collect()
    }

    /// Splits at whitespace outside quotes.
    pub fn words(&self) -> Vec<Text> {
        let (mut words, mut word, mut quote) = (Vec::new(), None::<Text>, None);
        let mut characters = self.characters.iter();
        while let Some((c, span)) = characters.next() {
            if quote.is_none() && c.is_whitespace() {
                words.extend(word.take());
                continue;
            }
            let word = word.get_or_insert_with(|| Text { span: span.clone(), ..Text::default() });
            word.span.end = span.end;
            match (*c, quote) {
                ('"' | '\'', None) => quote = Some(*c),
                _ if quote == Some(*c) => quote = None,
                ('\\', _) => {
                    if let Some((escaped, end)) = characters.next() {
                        word.characters.push((*escaped, span.start..end.end));
                        word.span.end = end.end;
                    }
                }
                _ => word.characters.push((*c, span.clone())),
            }
        }
        words.into_iter().chain(word).collect()
    }

    /// The two parts of `NAME=VALUE`.
    pub fn split_name(&self) -> Option<(String, Text)> {
        let at = self.characters.iter().position(|(c, _)| *c == '=')?;
        let name = self.characters[..at].iter().map(|(c, _)| c).collect();
        let span = self.characters[at].1.end..self.span.end;
        Some((name, Text { characters: self.characters[at + 1..].to_vec(), span }))
    }
}

fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.split_inclusive('\n')
        .scan(0, |next, line| Some((std::mem::replace(next, *next + line.len()), line)))
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with(['#', ';'])
}

/// The assignments in the `[Service]` section of a unit file.
pub fn service_settings(text: &str) -> Vec<Assignment> {
    let (mut found, mut is_service) = (Vec::new(), false);
    let mut lines = lines(text).filter(|(_, line)| !is_comment(line));
    while let Some((start, first)) = lines.next() {
        let (mut whole, mut next, mut end) = (Text::default(), Some((start, first)), start);
        while let Some((offset, line)) = next.take() {
            let content = line.trim_end();
            let placed =
                content.char_indices().map(|(at, c)| (c, offset + at..offset + at + c.len_utf8()));
            whole.characters.extend(placed);
            (whole.span.end, end) = (offset + content.len(), offset + line.len());
            if content.ends_with('\\') {
                whole.characters.last_mut().into_iter().for_each(|(c, _)| *c = ' ');
                next = lines.next();
            }
        }
        let first = first.trim_start_matches('\u{feff}').trim();
        match whole.split_name() {
            _ if first.starts_with('[') => is_service = first == "[Service]",
            Some((name, value)) if is_service => {
                found.push(Assignment { name: name.trim().into(), value, lines: start..end });
            }
            _ => {}
        }
    }
    found
}

/// The assignments of an environment file. systemd ignores a line that starts with `export`.
pub fn variables(text: &str) -> Vec<Assignment> {
    let (mut found, mut done) = (Vec::new(), 0);
    for (start, line) in lines(text) {
        let Some((name, rest)) =
            line.split_once('=').filter(|_| start >= done && !is_comment(line))
        else {
            continue;
        };
        let blanks = rest.len() - rest.trim_start_matches([' ', '\t']).len();
        let value = variable_value(text, start + name.len() + 1 + blanks);
        done = text[value.span.end..].find('\n').map_or(text.len(), |at| value.span.end + at + 1);
        let name = name.trim();
        if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            found.push(Assignment { name: name.into(), value, lines: start..done });
        }
    }
    found
}

/// Quotes count only at the start of a value, or straight after other quotes.
fn variable_value(text: &str, start: usize) -> Text {
    let mut value = Text { span: start..start, ..Text::default() };
    let (mut quote, mut is_bare, mut kept) = (None, false, 0);
    let mut characters = text[start..].char_indices().map(|(at, c)| (start + at, c)).peekable();
    while let Some((at, c)) = characters.next() {
        let mut end = at + c.len_utf8();
        match (c, quote) {
            ('\n' | '\r', None) => break,
            (' ' | '\t', None) => {
                value.characters.extend(is_bare.then_some((c, at..end)));
                continue;
            }
            ('"' | '\'', None) if !is_bare => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            ('\\', None | Some('"')) => {
                let is_escaped =
                    |(_, c): &(usize, char)| quote.is_none() || "\"\\`$\n".contains(*c);
                match characters.next_if(is_escaped) {
                    Some((_, '\n')) => end += 1,
                    Some((_, escaped)) => {
                        end += escaped.len_utf8();
                        value.characters.push((escaped, at..end));
                    }
                    None => value.characters.push((c, at..end)),
                }
                is_bare |= quote.is_none();
            }
            _ => {
                value.characters.push((c, at..end));
                is_bare |= quote.is_none();
            }
        }
        (value.span.end, kept) = (end, value.characters.len());
    }
    value.characters.truncate(kept);
    value
}

/// Whether systemd, and a shell within quotes, take every character of `text` as it is.
pub fn is_literal(text: &str) -> bool {
    !text.contains(|c: char| c.is_whitespace() || c.is_control() || "\"'\\`$".contains(c))
}

/// A variable's value for an environment file, which a shell could read too.
pub fn quoted(value: &str, always: bool) -> String {
    if !always && value.chars().all(|c| c.is_ascii_alphanumeric() || "-_=+/.,:@%".contains(c)) {
        return value.into();
    }
    let escape = |c| "\"\\`$".contains(c).then_some('\\').into_iter().chain([c]);
    format!("\"{}\"", String::from_iter(value.chars().flat_map(escape)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(found: Vec<Assignment>) -> Vec<(String, String)> {
        found.into_iter().map(|it| (it.name, it.value.string())).collect()
    }

    #[test]
    fn an_environment_file_reads_as_systemd_reads_it() {
        let text = "# A=0\nexport B=1\nC = a b  \r\nD=\"x \\\n y\"\nE='a\nF=b'\nG=a\"b\" # c\nH=\nI=\"\\$\\n\"";
        let expected = [
            ("C", "a b"),
            ("D", "x  y"),
            ("E", "a\nF=b"),
            ("G", "a\"b\" # c"),
            ("H", ""),
            ("I", "$\\n"),
        ];
        assert_eq!(pairs(variables(text)), expected.map(|(a, b)| (a.into(), b.into())));
    }

    #[test]
    fn any_value_reads_back_from_its_quoted_form() {
        for value in ["", "plain", "a b", "\"'\\`$(x)", " # ", "é<1%"] {
            let text = format!("A={}\nB=1\n", quoted(value, false));
            assert_eq!(
                pairs(variables(&text)),
                [("A".into(), value.into()), ("B".into(), "1".into())]
            );
        }
    }

    #[test]
    fn a_unit_continues_over_comments_and_its_words_know_their_place() {
        let text = "[Unit]\nA=0\n[Service]\nExecStart=/bin/x \\\n# no\n  \"--a=b c\" --d\n";
        let found = service_settings(text);
        let words = found[0].value.words();
        assert_eq!(found.len(), 1);
        assert_eq!(Vec::from_iter(words.iter().map(Text::string)), ["/bin/x", "--a=b c", "--d"]);
        assert_eq!(&text[words[1].span.clone()], "\"--a=b c\"");
    }
}
