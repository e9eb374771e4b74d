//! Finds the processes, timers and servers that a step does not reach.

use std::{collections::HashMap, fs, process, sync::atomic::Ordering::SeqCst};

use procfs::{
    net::{TcpNetEntry, TcpState, tcp, tcp6},
    process::{FDInfo, FDTarget, Process, Syscall},
};

use super::{
    files::ClockFiles,
    go::{GoProcesses, is_go_program},
    process_tree::{ProcessTree, Thread, describe_process, is_alive, list_process_threads},
};
use crate::{
    shared_state::{DATABASE_NAMES, LOOPBACK_HOST, OTHER_HOST},
    types::Unreached,
};

/// Each system call that can wait for a time, with the index of its timeout and whether that is a
/// pointer. Otherwise it is in milliseconds.
const TIMED_CALLS: &[(i64, &str, usize, bool)] = &[
    (libc::SYS_nanosleep, "nanosleep", 0, true),
    (libc::SYS_clock_nanosleep, "clock_nanosleep", 2, true),
    (libc::SYS_ppoll, "ppoll", 2, true),
    (libc::SYS_pselect6, "pselect", 4, true),
    (libc::SYS_epoll_pwait, "epoll_pwait", 3, false),
    (libc::SYS_epoll_pwait2, "epoll_pwait2", 3, true),
    (libc::SYS_futex, "futex", 3, true),
    (libc::SYS_futex_waitv, "futex_waitv", 3, true),
    (libc::SYS_rt_sigtimedwait, "sigtimedwait", 2, true),
    (libc::SYS_semtimedop, "semtimedop", 3, true),
    (libc::SYS_io_uring_enter, "io_uring_enter", 2, false),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_poll, "poll", 2, false),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_select, "select", 4, true),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_epoll_wait, "epoll_wait", 3, false),
];

/// A snapshot of the descendants.
pub struct Coverage<'a> {
    process_ids: Vec<i32>,
    files: &'a ClockFiles,
    go_processes: &'a GoProcesses,
}

impl<'a> Coverage<'a> {
    pub fn new(tree: &ProcessTree, files: &'a ClockFiles, go_processes: &'a GoProcesses) -> Self {
        Self { process_ids: tree.list_processes(), files, go_processes }
    }

    pub fn find_unreached_timer(&self) -> Option<Unreached> {
        self.process_ids.iter().find_map(|&process_id| {
            if self.go_processes.is_patched(process_id) {
                return None;
            }
            let mut threads = list_process_threads(process_id).into_iter();
            let mechanism = (threads.find_map(|thread| self.find_timed_call(thread)))
                .or_else(|| has_armed_timerfd(process_id).then_some("a timerfd"))?;
            let program = describe_process(process_id);
            let cause = self.check_process(process_id).err();
            Some(cause.unwrap_or(Unreached::KernelTimer { program, mechanism }))
        })
    }

    pub fn find_foreign_server(&self) -> Option<Unreached> {
        let (sockets, owners) = (list_tcp_sockets(), map_socket_owners(&self.process_ids));
        let own_sockets = map_socket_owners(&[process::id() as i32]);
        let is_known_port = |port: u16| {
            sockets.iter().any(|socket| {
                socket.state == TcpState::Listen
                    && socket.local_address.port() == port
                    && (owners.contains_key(&socket.inode)
                        || own_sockets.contains_key(&socket.inode))
            })
        };
        sockets.iter().find_map(|socket| {
            let address = socket.remote_address;
            let program = describe_process(*owners.get(&socket.inode)?);
            // A socket that this process has too was inherited from its parent.
            (socket.state == TcpState::Established
                && !own_sockets.contains_key(&socket.inode)
                && !is_known_port(socket.local_address.port())
                && !is_known_port(address.port()))
            .then_some(Unreached::ForeignServer { program, address })
        })
    }

    pub fn take_foreign_connection(&self) -> Option<Unreached> {
        let state = self.files.get_state();
        let process_ids = [&self.process_ids[..], &[process::id() as i32]].concat();
        let owners = map_socket_owners(&process_ids);
        let mut listeners = list_tcp_sockets();
        listeners.retain(|socket| socket.state == TcpState::Listen);
        let mut server = None;
        for (port, hosts) in (0..=u16::MAX).zip(&state.connected_ports) {
            let hosts = hosts.swap(0, SeqCst);
            let has_listener = |is_own| {
                listeners.iter().any(|socket| {
                    socket.local_address.port() == port
                        && owners.contains_key(&socket.inode) == is_own
                })
            };
            // A loopback port with no listener has refused the connection.
            let is_server =
                hosts & OTHER_HOST != 0 || (hosts & LOOPBACK_HOST != 0 && has_listener(false));
            if is_server && !has_listener(true) {
                server = Some(format!("port {port}"));
            }
        }
        // These slots are not reset, because `find_foreign_server` does not see an open Unix socket.
        let other_ids = state.other_unix_server_ids.iter().map(|slot| slot.load(SeqCst));
        let named_ids = state.unix_server_ids.iter().map(|slot| slot.load(SeqCst));
        for server_id in named_ids.chain(other_ids.filter(|id| *id > 0 && is_database(*id))) {
            let is_running = server_id < 0 || (server_id > 0 && is_alive(server_id));
            if is_running && !process_ids.contains(&server_id) {
                server = Some("a database's Unix socket".into());
            }
        }
        server.map(|server| Unreached::ForeignConnection { server })
    }

    pub fn check_client(&self, server_port: u16) -> Option<Result<(), Unreached>> {
        let is_connected = |socket: &TcpNetEntry| socket.state == TcpState::Established;
        let result = self.check_socket_owner(|socket| {
            is_connected(socket) && socket.remote_address.port() == server_port
        });
        // The server's end is read last, so that a client that has just closed does not appear foreign.
        let has_client = (list_tcp_sockets().iter())
            .any(|socket| is_connected(socket) && socket.local_address.port() == server_port);
        (has_client || result.is_ok()).then_some(result)
    }

    pub fn check_server(&self, port: u16) -> Result<(), Unreached> {
        self.check_socket_owner(|socket| {
            socket.state == TcpState::Listen && socket.local_address.port() == port
        })
    }

    fn check_socket_owner(
        &self,
        is_selected: impl Fn(&TcpNetEntry) -> bool,
    ) -> Result<(), Unreached> {
        let (sockets, owners) = (list_tcp_sockets(), map_socket_owners(&self.process_ids));
        let mut selected = sockets.iter().filter(|socket| is_selected(socket));
        let owner = selected.find_map(|socket| owners.get(&socket.inode));
        self.check_process(*owner.ok_or(Unreached::ForeignPeer)?)
    }

    /// Checks that the process reads virtual time.
    fn check_process(&self, process_id: i32) -> Result<(), Unreached> {
        let program = describe_process(process_id);
        if self.go_processes.is_patched(process_id) {
            return Ok(());
        } else if is_go_program(process_id) {
            return Err(Unreached::UnpatchedGo { program, cause: self.go_processes.get_error() });
        }
        // The maps name the file by its real path, which differs if TMPDIR has a symbolic link.
        let file_name = self.files.state_path.file_name().unwrap_or_default().to_string_lossy();
        let maps = fs::read_to_string(format!("/proc/{process_id}/maps")).unwrap_or_default();
        if maps.contains(&*file_name) { Ok(()) } else { Err(Unreached::NoLibrary { program }) }
    }

    /// Returns the timed system call that `thread` is in, unless the library made it.
    fn find_timed_call(&self, thread: Thread) -> Option<&'static str> {
        let slot = self.files.get_state().get_wait_slot(thread.id);
        let read_slot = || (slot.deadline.load(SeqCst), slot.started_at.load(SeqCst));
        let initial_slot = Some(read_slot()).filter(|(deadline, _)| *deadline == 0)?;
        let task = Process::new(thread.process_id).ok()?.task_from_tid(thread.id).ok()?;
        let Syscall::Blocked { syscall_number, argument_registers, .. } = task.syscall().ok()?
        else {
            return None;
        };
        let &(_, name, index, is_pointer) =
            TIMED_CALLS.iter().find(|call| call.0 == syscall_number)?;
        let timeout = argument_registers[index];
        let is_timed = if is_pointer { timeout != 0 } else { timeout as i32 > 0 };
        (is_timed && read_slot() == initial_slot).then_some(name)
    }
}

fn is_database(process_id: i32) -> bool {
    let program = describe_process(process_id);
    DATABASE_NAMES.iter().any(|name| program.contains(name))
}

fn list_descriptors(process_id: i32) -> impl Iterator<Item = FDInfo> {
    Process::new(process_id).and_then(|process| process.fd()).into_iter().flatten().flatten()
}

fn has_armed_timerfd(process_id: i32) -> bool {
    list_descriptors(process_id).any(|descriptor| {
        matches!(&descriptor.target, FDTarget::AnonInode(kind) if kind.contains("timerfd"))
            && fs::read_to_string(format!("/proc/{process_id}/fdinfo/{}", descriptor.fd))
                .is_ok_and(|info| !info.contains("it_value: (0, 0)"))
    })
}

/// Maps the inode of each socket to the last process that has it open, which is the youngest.
fn map_socket_owners(process_ids: &[i32]) -> HashMap<u64, i32> {
    let mut owners = HashMap::new();
    for &process_id in process_ids {
        for descriptor in list_descriptors(process_id) {
            if let FDTarget::Socket(inode) = descriptor.target {
                owners.insert(inode, process_id);
            }
        }
    }
    owners
}

fn list_tcp_sockets() -> Vec<TcpNetEntry> {
    // The second table is missing if IPv6 is disabled.
    [tcp(), tcp6()].into_iter().flatten().flatten().collect()
}
