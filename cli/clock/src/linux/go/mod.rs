//! Puts Go programs on the clock. They read the time from the vDSO, and wait in raw system calls.

mod startup_trap;
mod vdso;

use std::{collections::HashMap, fs::File, io, sync::Arc};

use elf::{ElfStream, endian::AnyEndian};
use parking_lot::Mutex;

use self::vdso::PatchedVdso;
use super::process_tree::{list_process_threads, send_signal};

#[derive(Default)]
pub struct GoProcesses(Mutex<State>);

#[derive(Default)]
struct State {
    offset: i64,
    /// Keyed by process id.
    patched: HashMap<i32, PatchedVdso>,
    last_error: Option<io::Error>,
}

impl GoProcesses {
    /// Patches each Go program that descends from the current thread, before it reads the time.
    pub fn start_patching() -> Arc<Self> {
        let processes = Arc::new(Self::default());
        let shared = processes.clone();
        if let Err(error) = startup_trap::install_trap(move |id| shared.patch_process(id)) {
            let error = io::Error::other(format!("cannot install a seccomp filter: {error}"));
            processes.0.lock().last_error = Some(error);
        }
        processes
    }

    fn patch_process(&self, thread_id: i32) {
        if !is_go_program(thread_id) {
            return;
        }
        let mut state = self.0.lock();
        // Only the first call of a process finds it unpatched, and its main thread makes that one.
        match PatchedVdso::patch_process(thread_id, state.offset) {
            Ok(Some(vdso)) => _ = state.patched.insert(thread_id, vdso),
            Ok(None) => {}
            Err(error) => state.last_error = Some(error),
        }
    }

    pub fn set_offset(&self, offset: i64) {
        let mut state = self.0.lock();
        state.offset = offset;
        // The write fails once the process has exited, or replaced its program.
        state.patched.retain(|_, vdso| vdso.write_offset(offset).is_ok());
        // The runtime handles SIGURG as a preemption request, and then rechecks its timers.
        for thread in state.patched.keys().flat_map(|id| list_process_threads(*id)) {
            send_signal(thread.process_id, Some(thread.id), libc::SIGURG);
        }
    }

    pub fn has_process(&self) -> bool {
        !self.0.lock().patched.is_empty()
    }

    pub fn is_patched(&self, process_id: i32) -> bool {
        self.0.lock().patched.contains_key(&process_id)
    }

    /// Returns the likely reason why a Go program is not patched.
    pub fn get_error(&self) -> String {
        let state = self.0.lock();
        state.last_error.as_ref().map_or("its start was not detected".into(), io::Error::to_string)
    }
}

pub fn is_go_program(process_id: i32) -> bool {
    let Ok(file) = File::open(format!("/proc/{process_id}/exe")) else { return false };
    ElfStream::<AnyEndian, _>::open_stream(file).is_ok_and(|mut program| {
        matches!(program.section_header_by_name(".go.buildinfo"), Ok(Some(_)))
    })
}
