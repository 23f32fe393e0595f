//! rsync's exclude patterns, to know which files a mount holds without running rsync.

use regex_lite::Regex;

/// One pattern of `rsync_exclude`, or one line of a file that `rsync_filter` names.
#[derive(Debug, Clone)]
pub struct Exclude {
    regex: Regex,
    directories_only: bool,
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
            directories_only,
        })
    }

    /// The patterns of a file such as `.gitignore`. As for rsync, `!` has no meaning there.
    pub fn parse_file(text: &str) -> Vec<Self> {
        text.lines()
            .filter(|line| !line.is_empty() && !line.starts_with(['#', ';']))
            .filter_map(Self::parse)
            .collect()
    }

    /// `path` starts with `/`, which stands for the directory that the pattern belongs to.
    pub fn matches(&self, path: &str, is_directory: bool) -> bool {
        (is_directory || !self.directories_only) && self.regex.is_match(path)
    }
}
