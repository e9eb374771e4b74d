//! Failures of the sender's host: power cuts, a full or stalled disk and clock jumps. These tests
//! need Linux, strace and libfaketime. The ignored ones also need root and loop devices.

mod clock;
mod durability;
mod durable_state;
mod key_rotation;
mod loop_device;
mod stalled_disk;
