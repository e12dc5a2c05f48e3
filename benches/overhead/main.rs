//! The time that the layer adds, beside its peers: `cargo bench --bench overhead [-- PART_OF_A_CASE]`

mod built;
mod features;
mod first_try;
mod loopback;
#[path = "../peers/mod.rs"]
mod peers;
mod race;
mod replicas;
mod scale;
mod trouble;

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let _timers = runtime.enter();
    first_try::run();
    features::run(&runtime);
    replicas::run(&runtime);
    trouble::run();
    scale::run();
    loopback::run(&runtime);
    built::run(&runtime);
}
