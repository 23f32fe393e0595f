//! Enums of words in JSON, to which a newer server may add.

macro_rules! open_enum {
    ($name:ident { $($variant:ident = $word:literal),* $(,)? }) => {
        #[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $(#[serde(rename = $word)] $variant,)*
            #[serde(untagged)]
            Other(String),
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)*
                    Self::Other(word) => word,
                })
            }
        }
    };
}

pub(crate) use open_enum;

#[test]
#[allow(unreachable_pub)]
fn an_unknown_word_is_kept() {
    open_enum!(Colour { DarkRed = "dark-red" });
    let read: Vec<Colour> = serde_json::from_str(r#"["dark-red", "blue"]"#).unwrap();
    assert_eq!(read, [Colour::DarkRed, Colour::Other("blue".into())]);
    assert_eq!(
        serde_json::to_string(&read).unwrap(),
        r#"["dark-red","blue"]"#
    );
}
