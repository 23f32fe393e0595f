//! rsync's exclude patterns, to know which files a mount holds without running rsync.

use regex_lite::Regex;

/// One pattern of `rsync_exclude`, or one line of a file that `rsync_filter` names.
#[derive(Debug, Clone)]
pub struct Exclude {
    regex: Regex,
    /// The longest text that every match has, which is much quicker to look for.
    literal: String,
    directories_only: bool,
    /// It takes back what an earlier line has left out.
    pub is_negated: bool,
}

impl Exclude {
    /// A pattern that can match nothing gives none.
    pub fn parse(pattern: &str) -> Option<Self> {
        let (pattern, with_contents) = pattern
            .strip_suffix("/***")
            .map_or((pattern, false), |directory| (directory, true));
        let directories_only = with_contents || pattern.ends_with('/');
        let pattern = pattern.trim_end_matches('/');
        let (anchor, mut rest) = match pattern.strip_prefix('/') {
            Some(rest) => ("^/", rest),
            None if pattern.starts_with("**") => ("^", pattern),
            None => ("/", pattern),
        };
        let wild = rest.contains(['*', '?', '[']);
        let outside_classes = rest.split(['[', '\\']).next().unwrap_or_default();
        let literal = outside_classes
            .split(['*', '?'])
            .max_by_key(|text| text.len())?
            .to_owned();
        let mut regex = format!("(?s){anchor}");
        while let Some(c) = rest.chars().next() {
            rest = &rest[c.len_utf8()..];
            match c {
                '*' if rest.starts_with('*') => {
                    rest = rest.trim_start_matches('*');
                    regex += ".*";
                }
                '*' => regex += "[^/]*",
                '?' => regex += "[^/]",
                '[' => {
                    let (class, after) = rest.split_once(']')?;
                    regex += &class
                        .strip_prefix(['!', '^'])
                        .map_or(format!("[{class}]"), |negated| format!("[^/{negated}]"));
                    rest = after;
                }
                '\\' if wild => {
                    let (escaped, after) = rest.split_at(rest.chars().next()?.len_utf8());
                    regex += &regex_lite::escape(escaped);
                    rest = after;
                }
                _ => regex += &regex_lite::escape(c.encode_utf8(&mut [0; 4])),
            }
        }
        Some(Self {
            regex: Regex::new(&format!("{regex}$")).ok()?,
            literal,
            directories_only,
            is_negated: false,
        })
    }

    /// The patterns of a filter file. As for rsync, `!` has no meaning there, except in git's own file.
    pub fn parse_file(name: &str, text: &str) -> Vec<Self> {
        let parse = |line: &str| match line.strip_prefix('!').filter(|_| name == ".gitignore") {
            Some(pattern) => Some(Self {
                is_negated: true,
                ..Self::parse(pattern)?
            }),
            None => Self::parse(line),
        };
        text.lines()
            .filter(|line| !line.is_empty() && !line.starts_with(['#', ';']))
            .filter_map(parse)
            .collect()
    }

    /// `path` starts with `/`, which stands for the directory that the pattern belongs to.
    pub fn matches(&self, path: &str, is_directory: bool) -> bool {
        (is_directory || !self.directories_only)
            && path.contains(&self.literal)
            && self.regex.is_match(path)
    }
}
