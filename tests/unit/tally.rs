use super::*;

#[test]
fn only_the_destination_that_opened_a_slot_is_counted_there_and_only_while_there_is_room() {
    let (tally, own) = (Tally::new(), Destination::authority("own"));
    let mut others = (0..).map(|n| Destination::authority(&format!("host{n}")));
    let other = others
        .find(|other| other.slot(SLOTS) == own.slot(SLOTS))
        .unwrap();
    assert!(!tally.count(own));
    assert!(tally.open(own, 3) && !tally.open(other, 3));
    assert!(tally.count(own) && !tally.count(other));
    assert_eq!(tally.close(own), 2);
    assert!(tally.open(other, 1) && !tally.count(own));
    assert!(tally.count(other) && !tally.count(other));
    assert_eq!(tally.close(other), 0);
}
