//! Records the servers that programs connect to. A connection that lasts for one request is too
//! brief for Hookproof to find in `/proc`.

use core::{slice, sync::atomic::Ordering::SeqCst};

use crate::{
    clock::get_state,
    shared_state::{DATABASE_NAMES, LOOPBACK_HOST, OTHER_HOST},
    system::{call_kernel, get_errno, number},
};

const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const SOCK_STREAM: i32 = 1;
const SOL_SOCKET: i64 = 1;
const SO_TYPE: i64 = 3;
const SO_PEERCRED: i64 = 17;

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(socket: i32, address: *const u8, size: u32) -> i32 {
    const EINPROGRESS: i32 = 115;
    let result = original!(c"connect" -> i32, socket => i32, address => *const u8, size => u32);
    // The kernel has read `size` bytes at `address`, so they are valid.
    if (result == 0 || get_errno() == EINPROGRESS) && size >= 2 {
        record_server(socket, slice::from_raw_parts(address, size as usize));
    }
    result
}

unsafe fn record_server(socket: i32, address: &[u8]) -> Option<()> {
    let state = get_state().filter(|_| read_option(socket, SO_TYPE) == SOCK_STREAM)?;
    let is_loopback = match u16::from_ne_bytes(*address.first_chunk()?) {
        AF_INET => *address.get(4)? == 127,
        AF_INET6 => u128::from_be_bytes(*address.get(8..)?.first_chunk()?) == 1,
        AF_UNIX => {
            let has_name =
                |name: &&str| address.windows(name.len()).any(|part| part == name.as_bytes());
            // A server in another PID namespace has the id 0, which marks an unused slot.
            let server_id = Some(read_option(socket, SO_PEERCRED)).filter(|id| *id != 0);
            let slot = match DATABASE_NAMES.iter().position(has_name) {
                Some(index) => state.unix_server_ids.get(index),
                None => {
                    let slots = &state.other_unix_server_ids;
                    slots.get(server_id? as usize % slots.len())
                }
            };
            slot?.store(server_id.unwrap_or(-1), SeqCst);
            return Some(());
        }
        _ => return None,
    };
    let port = u16::from_be_bytes(*address.get(2..)?.first_chunk()?);
    let host = if is_loopback { LOOPBACK_HOST } else { OTHER_HOST };
    state.connected_ports[usize::from(port)].fetch_or(host, SeqCst);
    Some(())
}

/// Returns the first field of the option's value, or 0 after an error.
unsafe fn read_option(socket: i32, option: i64) -> i32 {
    let (mut value, mut size) = (0_i32, size_of::<i32>() as u32);
    let (value_address, size_address) = (&raw mut value as i64, &raw mut size as i64);
    let arguments = [socket.into(), SOL_SOCKET, option, value_address, size_address, 0];
    call_kernel(number::GETSOCKOPT, arguments);
    value
}
