//! Reads a path pattern in axum's syntax.

/// Bounds the depth of a lookup.
const MOST_SEGMENTS: usize = 64;

pub(crate) enum Segment {
    Literal(String),
    /// At least one character, between a prefix and a suffix that are often empty.
    Parameter(Affixes),
    /// Everything that follows, or nothing.
    Leftovers,
}

pub(crate) type Affixes = (String, String);

/// The pattern's segments, or the rule that it breaks.
pub(crate) fn parse(pattern: &str) -> Result<Vec<Segment>, &'static str> {
    let path = pattern.strip_prefix('/').ok_or("must start with /")?;
    if path.contains(|c: char| c.is_whitespace() || c.is_control() || c == '?' || c == '#') {
        return Err("is matched against the path as it is sent, with no space, query or fragment");
    }
    if path.split('/').nth(MOST_SEGMENTS).is_some() {
        return Err("must have at most 64 segments");
    }
    let segments: Vec<_> = path.split('/').map(segment).collect::<Result<_, _>>()?;
    let mut leading = segments.iter().rev().skip(1);
    if leading.any(|segment| matches!(segment, Segment::Leftovers)) {
        return Err("{*rest} must be the last segment");
    }
    Ok(segments)
}

fn segment(text: &str) -> Result<Segment, &'static str> {
    const UNPAIRED: &str = "has a brace with no partner; double it to mean the character";
    if text.starts_with([':', '*']) {
        return Err("write a parameter as {name}, and a catch-all as {*rest}");
    }
    let mut literal = String::new();
    // The text before the parameter, and the parameter's name.
    let mut parameter = None;
    let mut rest = text;
    while let Some(at) = rest.find(['{', '}']) {
        let (before, brace) = rest.split_at(at);
        literal.push_str(before);
        if brace.starts_with("{{") || brace.starts_with("}}") {
            literal.push_str(&brace[..1]);
            rest = &brace[2..];
            continue;
        }
        let name;
        (name, rest) = (brace.strip_prefix('{').and_then(|b| b.split_once('}'))).ok_or(UNPAIRED)?;
        if name.contains('{') {
            return Err(UNPAIRED);
        }
        if name.trim_start_matches('*').is_empty() {
            return Err("a parameter needs a name, as in {id} or {*rest}");
        }
        if parameter
            .replace((std::mem::take(&mut literal), name))
            .is_some()
        {
            return Err("a segment can hold only one parameter");
        }
    }
    literal.push_str(rest);
    match parameter {
        None => Ok(Segment::Literal(literal)),
        Some((prefix, name)) if !name.starts_with('*') => Ok(Segment::Parameter((prefix, literal))),
        Some((prefix, _)) if prefix.is_empty() && literal.is_empty() => Ok(Segment::Leftovers),
        Some(_) => Err("{*rest} must be a whole segment"),
    }
}
