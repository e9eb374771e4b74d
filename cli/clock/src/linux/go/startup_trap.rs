//! Pauses each Go program at its start, with a seccomp filter that descendants inherit.
//!
//! Before it first reads the time, the runtime counts the processors by calling `sched_getaffinity`
//! with a buffer of an unusual size. The filter reports that call, and lets every call proceed.
#![allow(unsafe_code, reason = "seccomp notifications have no safe interface")]

use std::{io, mem, sync::mpsc, thread};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

const GO_AFFINITY_BUFFER_SIZE: u32 = 8192;

/// Calls `handle_start` with the id of each paused thread, which continues when it returns.
pub fn install_trap(handle_start: impl Fn(i32) + Send + 'static) -> io::Result<()> {
    // A thread that started after the filter would inherit it, and could wait for itself.
    let (listener_sender, listener_receiver) = mpsc::channel();
    thread::Builder::new().name("clock-trap".into()).spawn(move || {
        if let Ok(listener) = listener_receiver.recv() {
            // Once the listener is closed the call fails, so it stays open until this process exits.
            loop {
                serve_notification(listener, &handle_start);
            }
        }
    })?;
    let listener = install_filter().or_else(|error| {
        if error.kind() != io::ErrorKind::PermissionDenied {
            return Err(error);
        }
        // Without CAP_SYS_ADMIN, a filter requires that setuid programs gain no privileges.
        // SAFETY: the call takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) };
        install_filter()
    })?;
    listener_sender.send(listener).map_err(io::Error::other)
}

/// Returns the descriptor that receives the notifications.
fn install_filter() -> io::Result<i32> {
    let build_instruction = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| build_instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let skip_unless = |value, count| build_instruction(BPF_JMP | BPF_JEQ | BPF_K, value, count);
    let mut instructions = [
        load(mem::offset_of!(seccomp_data, nr)),
        skip_unless(libc::SYS_sched_getaffinity as u32, 3),
        load(mem::offset_of!(seccomp_data, args) + size_of::<u64>()),
        skip_unless(GO_AFFINITY_BUFFER_SIZE, 1),
        build_instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
        build_instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program =
        libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: `program` and its instructions outlive the call, which copies them.
    match unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
    } {
        -1 => Err(io::Error::last_os_error()),
        listener => Ok(listener as i32),
    }
}

/// Either `ioctl` fails if a signal interrupts it or the paused thread, which then calls again.
fn serve_notification(listener: i32, handle_start: &impl Fn(i32)) {
    // SAFETY: the type has only integers, and the kernel requires that they be zero.
    let mut request: libc::seccomp_notif = unsafe { mem::zeroed() };
    // SAFETY: this request writes one `seccomp_notif`.
    if unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut request) } != 0 {
        return;
    }
    handle_start(request.pid as i32);
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    let response = libc::seccomp_notif_resp { id: request.id, val: 0, error: 0, flags };
    // SAFETY: this request reads one `seccomp_notif_resp`.
    unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
}
