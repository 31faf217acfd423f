//! The kernel's clock and random numbers.

use jiff::Timestamp;
use ring::rand::{SystemRandom, generate};

use super::Linux;
use crate::ports::Clock;

impl Clock for Linux {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn random(&self) -> u32 {
        let bytes = generate(&SystemRandom::new()).expect("the kernel gives random numbers");
        u32::from_be_bytes(bytes.expose())
    }
}
