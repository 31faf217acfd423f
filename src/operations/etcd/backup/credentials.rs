//! The file with the keys for S3: shell variables, or one profile in Amazon's own format.

#[derive(PartialEq)]
pub struct Credentials {
    pub key_id: String,
    pub secret: String,
    pub token: Option<String>,
}

impl Credentials {
    /// The error never quotes the file.
    pub fn parse(text: &str) -> Result<Self, String> {
        let setting = |wanted: &str| {
            let pairs =
                text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once('='));
            let named = pairs.filter(|(name, _)| {
                name.trim().trim_start_matches("export ").trim().eq_ignore_ascii_case(wanted)
            });
            let values = named.filter_map(|(_, value)| value.split_whitespace().next());
            let mut values = Vec::from_iter(
                values.map(|it| it.trim_matches(['"', '\''])).filter(|it| !it.is_empty()),
            );
            values.dedup();
            match values[..] {
                [] => Ok(None),
                [value] => Ok(Some(value.to_owned())),
                _ => Err(format!("it has several values for {wanted}; keep one")),
            }
        };
        let required = |name| setting(name)?.ok_or(format!("it needs a line {name}=..."));
        Ok(Self {
            key_id: required("AWS_ACCESS_KEY_ID")?,
            secret: required("AWS_SECRET_ACCESS_KEY")?,
            token: setting("AWS_SESSION_TOKEN")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_ways_to_write_the_keys_give_the_same_ones() {
        for text in [
            "AWS_ACCESS_KEY_ID=id\nAWS_SECRET_ACCESS_KEY=a/b+c=",
            "\u{feff}export AWS_ACCESS_KEY_ID='id'\r\nexport AWS_SECRET_ACCESS_KEY=\"a/b+c=\" # ours\r\n",
            "[default]\n# aws_access_key_id = old\naws_access_key_id = id\naws_secret_access_key = a/b+c= \n",
        ] {
            let expected =
                Credentials { key_id: "id".into(), secret: "a/b+c=".into(), token: None };
            assert!(Credentials::parse(text) == Ok(expected), "{text}");
        }
    }

    #[test]
    fn two_profiles_or_a_missing_key_are_named() {
        let error = |text| Credentials::parse(text).err().unwrap();
        assert!(
            error("[a]\naws_access_key_id=1\n[b]\naws_access_key_id=2\n")
                .contains("several values")
        );
        assert_eq!(error("AWS_ACCESS_KEY_ID=1"), "it needs a line AWS_SECRET_ACCESS_KEY=...");
    }
}
