use super::*;

#[test]
fn bins_tile_the_whole_range() {
    for index in 0..BINS {
        assert_eq!(bin(start(index)), index);
        assert_eq!(bin(start(index + 1) - 1), index);
    }
    assert_eq!(bin(u32::MAX.into()), BINS - 1);
}

#[test]
fn the_reading_is_just_above_the_percentile_and_follows_a_change() {
    let latency = Latency::new(90.0);
    for scale in [10, 1] {
        for sample in 0..20_000 {
            latency.record(Duration::from_millis((sample % 100 + 1) * scale));
            assert_eq!(latency.get().is_some(), scale == 1 || sample >= 31);
        }
        let millis = latency.get().unwrap().as_millis() as u64;
        assert!((90 * scale..=96 * scale).contains(&millis), "{millis}");
    }
}
