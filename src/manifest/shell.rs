//! Enough of the shell's grammar to split a script into commands and words. Syntax that could hide
//! a command, or change what a word means, is refused.

use std::ops::Range;

/// Replaces a shell expansion in a word's value. `has_placeholder` treats it as a placeholder.
pub const EXPANSION: &str = "$(shell-expansion)";

#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    pub span: Range<usize>,
    pub value: String,
}

/// Why a script cannot be interpreted from its text alone, and the byte offset of the cause.
#[derive(Clone, Debug, PartialEq)]
pub struct UnsupportedScript {
    pub at: usize,
    pub reason: String,
}

impl UnsupportedScript {
    pub fn new(at: usize, reason: impl Into<String>) -> Self {
        Self { at, reason: reason.into() }
    }
}

/// Each simple command's words, without its redirections.
pub fn commands(script: &str) -> Result<Vec<Vec<Word>>, UnsupportedScript> {
    let mut scanner = Scanner { script, at: 0 };
    let (mut commands, mut words, mut redirecting) = (Vec::new(), Vec::<Word>::new(), false);
    while let Some(next) = scanner.rest().chars().next() {
        let (at, rest) = (scanner.at, scanner.rest());
        match next {
            ' ' | '\t' => scanner.at += 1,
            '\\' if rest.starts_with("\\\n") => scanner.at += 2,
            '#' => scanner.at += rest.find('\n').unwrap_or(rest.len()),
            '<' if rest.starts_with("<<") => {
                return Err(UnsupportedScript::new(at, "has a here-document"));
            }
            '<' | '>' | '&' if next != '&' || rest.starts_with("&>") => {
                // The 2 of `2>&1` is not an argument.
                words.pop_if(|word| script[word.span.start..at].parse::<u8>().is_ok());
                scanner.at += rest.len() - rest.trim_start_matches(['<', '>', '&', '|']).len();
                redirecting = true;
            }
            '(' if redirecting || !words.iter().all(|word| is_keyword(&word.value)) => {
                return Err(UnsupportedScript::new(
                    at,
                    "has a function, an array or a process substitution",
                ));
            }
            '\n' | ';' | '&' | '|' | '(' | ')' => {
                scanner.at += 1;
                commands.push(std::mem::take(&mut words));
            }
            _ => {
                let word = scanner.word()?;
                if matches!(word.value.as_str(), "case" | "eval" | "alias" | "function")
                    && words.iter().all(|word| is_keyword(&word.value))
                {
                    return Err(UnsupportedScript::new(at, format!("uses `{}`", word.value)));
                }
                words.extend((!std::mem::take(&mut redirecting)).then_some(word));
            }
        }
    }
    commands.push(words);
    Ok(commands)
}

/// Whether a command may follow this word.
pub fn is_keyword(word: &str) -> bool {
    ["exec", "if", "then", "elif", "else", "while", "until", "do", "{", "!"].contains(&word)
}

/// Quotes `value` as one shell word, if it needs quotes.
pub fn quote(value: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_=+/.,:@%".contains(c);
    // A final colon is quoted because the YAML around the script could take it for a key.
    if value.chars().all(is_plain) && !value.is_empty() && !value.ends_with(':') {
        return value.into();
    }
    format!("'{}'", value.replace('\'', r"'\''"))
}

struct Scanner<'a> {
    script: &'a str,
    at: usize,
}

impl<'a> Scanner<'a> {
    fn rest(&self) -> &'a str {
        &self.script[self.at..]
    }

    fn take(&mut self) -> Option<char> {
        self.rest().chars().next().inspect(|c| self.at += c.len_utf8())
    }

    fn take_through(&mut self, closing: char) -> Result<&'a str, UnsupportedScript> {
        let unclosed = || UnsupportedScript::new(self.at - 1, format!("lacks a closing {closing}"));
        let (inside, _) = self.rest().split_once(closing).ok_or_else(unclosed)?;
        self.at += inside.len() + 1;
        Ok(inside)
    }

    fn word(&mut self) -> Result<Word, UnsupportedScript> {
        let (start, mut value, mut quoted) = (self.at, String::new(), false);
        while quoted || !self.rest().starts_with(|c| " \t\n;&|()<>".contains(c)) {
            match self.take() {
                None if quoted => return Err(UnsupportedScript::new(start, "lacks a closing \"")),
                None => break,
                Some('"') => quoted = !quoted,
                Some('\'') if !quoted => value += self.take_through('\'')?,
                Some('\\') => match self.take() {
                    Some('\n') => {}
                    Some(c) if !quoted || "$`\"\\".contains(c) => value.push(c),
                    other => value.extend(['\\'].into_iter().chain(other)),
                },
                Some(opening @ ('$' | '`')) => {
                    self.skip_expansion(opening)?;
                    value += EXPANSION;
                }
                // bash makes two words of `{a,b}`.
                Some('{') if !quoted && !self.rest().starts_with(char::is_whitespace) => {
                    value += EXPANSION
                }
                Some(c) => value.push(c),
            }
        }
        Ok(Word { span: start..self.at, value })
    }

    fn skip_expansion(&mut self, opening: char) -> Result<(), UnsupportedScript> {
        let start = self.at - 1;
        let inside = match (opening, self.rest().chars().next()) {
            ('`', _) => self.take_through('`')?,
            _ if self.rest().starts_with("((") => {
                let sum = &self.take_through(')')?[2..];
                self.take_through(')').map(|_| sum)?
            }
            (_, Some('(')) => &self.take_through(')')?[1..],
            (_, Some('{')) => &self.take_through('}')?[1..],
            (_, Some('\'')) => return Err(UnsupportedScript::new(start, "has a $'...' string")),
            _ => "",
        };
        let unpaired = |quote| inside.matches(quote).count() % 2 == 1;
        if inside.contains(['(', '{', '\\']) || unpaired('\'') || unpaired('"') {
            return Err(UnsupportedScript::new(start, "has a nested expansion"));
        }
        Ok(())
    }
}
