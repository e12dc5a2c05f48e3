//! Request heads and bodies that are kept, and response bodies that are read.

mod foreign;
mod heads;
mod idle;
mod responses;
mod streams;
mod uploads;
