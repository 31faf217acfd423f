//! Kubernetes quantities, such as `250m` and `2Gi`.

/// The amount in thousandths, rounded up as Kubernetes rounds it.
pub fn quantity(text: &str) -> Option<u128> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let power = |prefix| Some("kMGTPE".find(prefix)? as u32 + 1);
    let thousandths = match unit.chars().collect::<Vec<_>>()[..] {
        ['m'] => 1,
        [] => 1000,
        ['K', 'i'] => 1000 * 1024,
        [prefix] => 1000 * 1000u128.pow(power(prefix)?),
        [prefix, 'i'] if prefix != 'k' => 1000 * 1024u128.pow(power(prefix)?),
        ['e' | 'E', ..] => 10u128.checked_pow(unit[1..].parse::<u8>().map(u32::from).ok()? + 3)?,
        _ => return None,
    };
    Some(digits.checked_mul(thousandths)?.div_ceil(10u128.checked_pow(fraction.len() as u32)?))
}

#[cfg(test)]
mod tests {
    use super::quantity;

    #[test]
    fn equal_amounts_are_equal_however_they_are_written() {
        for (a, b) in [("250m", "0.25"), ("1Gi", "1024Mi"), ("1.5k", "15e2"), ("1Ki", "1024")] {
            assert_eq!(quantity(a).unwrap(), quantity(b).unwrap());
        }
        assert_eq!(["", "1GB", "1K", "-1", "1.2.3", "Mi", "1e99"].map(quantity), [None; 7]);
    }
}
