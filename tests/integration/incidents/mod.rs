//! What an engineer on call uses: snapshots, pauses and `fail_fast`, and the recipes for everyday jobs.

mod fail_fast;
mod pause;
mod recipes;
mod snapshot;
