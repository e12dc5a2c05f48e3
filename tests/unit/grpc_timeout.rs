use super::*;

#[test]
fn only_the_specified_form_is_read() {
    assert_eq!(parse(b"1S"), Some(Duration::from_secs(1)));
    assert_eq!(
        parse(b"99999999H"),
        Some(Duration::from_secs(99_999_999 * 3600))
    );
    for bad in [
        "",
        "S",
        "1",
        "1s",
        "+1S",
        "-1S",
        "1.5S",
        "100000000n",
        " 1S",
    ] {
        assert_eq!(parse(bad.as_bytes()), None, "{bad}");
    }
}

#[test]
fn a_timeout_is_never_rounded_up() {
    assert_eq!(format(Duration::from_nanos(99_999_999)), "99999999n");
    assert_eq!(format(Duration::from_nanos(100_000_999)), "100000u");
    assert_eq!(format(Duration::from_secs(100_000_000)), "1666666M");
    assert_eq!(format(Duration::MAX), "99999999H");
}
