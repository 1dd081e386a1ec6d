//! What the names of files and variables say.

/// Whether all of `name` fits `pattern`, in which `*` is any text. Letter case doesn't count.
pub fn matches(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.to_lowercase(), name.to_lowercase());
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inside = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    inside
        .and_then(|inside| {
            middle.split('*').try_fold(inside, |left, part| Some(left.split_once(part)?.1))
        })
        .is_some()
}

pub fn suggests_concentration(name: &str) -> bool {
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphabetic());
    !["stdev", "error", "uncert", "flag", "qa_"].iter().any(|word| name.contains(word))
        && words.any(|word| {
            word.contains("conc") || ["sic", "aice", "icec", "icecon", "ci"].contains(&word)
        })
}
