//! Redirects `clock_gettime` in one process's vDSO to a stub that adds the offset. A write through
//! `/proc/PID/mem` gives that process a private copy of the page, so no other process is affected.

use std::{fs::File, io, os::unix::fs::FileExt};

use elf::{ElfBytes, abi::PT_LOAD, endian::AnyEndian};
use procfs::process::{MMapPath, Process};

/// The stub's code, followed by the offset in nanoseconds.
const STUB_SIZE: usize = 80;
const OFFSET_SIZE: usize = size_of::<i64>();

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, reason = "the stub is machine code")]
mod stub {
    // It is data here, and position-independent. It uses only registers that a callee may clobber.
    std::arch::global_asm!(
        ".pushsection .rodata",
        ".globl hookproof_clock_stub",
        "hookproof_clock_stub:",
        "mov eax, {clock_gettime}",
        "syscall",
        "test eax, eax",
        "jnz 3f",
        // Clocks 2, 3 and the negative ones measure processor time.
        "cmp edi, 2",
        "jb 2f",
        "cmp edi, 4",
        "jl 3f",
        "2: mov rax, [rip + 4f]",
        "add rax, [rsi + 8]",
        "xor edx, edx",
        "mov ecx, 1000000000",
        "div rcx",
        "add [rsi], rax",
        "mov [rsi + 8], rdx",
        "xor eax, eax",
        "3: ret",
        ".org hookproof_clock_stub + {code_size}",
        "4: .quad 0",
        ".popsection",
        clock_gettime = const libc::SYS_clock_gettime,
        code_size = const super::STUB_SIZE - super::OFFSET_SIZE,
    );

    // SAFETY: the assembly above defines exactly this many constant bytes.
    unsafe extern "C" {
        safe static hookproof_clock_stub: [u8; super::STUB_SIZE];
    }

    pub fn get_code() -> Option<&'static [u8]> {
        Some(&hookproof_clock_stub[..super::STUB_SIZE - super::OFFSET_SIZE])
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod stub {
    pub fn get_code() -> Option<&'static [u8]> {
        None
    }
}

pub struct PatchedVdso {
    /// Refers to the address space that was patched, even if the process id is reused.
    memory: File,
    offset_address: u64,
}

impl PatchedVdso {
    /// The process must be paused. Returns `None` if it is already patched.
    pub fn patch_process(process_id: i32, offset: i64) -> io::Result<Option<Self>> {
        let code = stub::get_code().ok_or_else(|| io::Error::other("that requires x86-64"))?;
        let maps = Process::new(process_id).and_then(|process| process.maps());
        let mapping =
            maps.map_err(io::Error::other)?.into_iter().find(|map| map.pathname == MMapPath::Vdso);
        let (start, end) = mapping.ok_or_else(|| io::Error::other("it has no vDSO"))?.address;
        let memory =
            File::options().read(true).write(true).open(format!("/proc/{process_id}/mem"))?;
        let mut image = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut image, start)?;
        let stub_position = image.len() - STUB_SIZE;
        if image[stub_position..].starts_with(code) {
            return Ok(None);
        }
        let entry = find_entry(&image, stub_position as u64)
            .ok_or_else(|| io::Error::other("the vDSO has no clock_gettime, or no free space"))?;

        let vdso = Self { memory, offset_address: end - OFFSET_SIZE as u64 };
        vdso.write_offset(offset)?;
        vdso.memory.write_all_at(code, start + stub_position as u64)?;
        let mut jump = [0xe9; 5];
        let distance = stub_position as u32 - (entry as u32 + jump.len() as u32);
        jump[1..].copy_from_slice(&distance.to_le_bytes());
        vdso.memory.write_all_at(&jump, start + entry)?;
        Ok(Some(vdso))
    }

    pub fn write_offset(&self, offset: i64) -> io::Result<()> {
        self.memory.write_all_at(&offset.to_le_bytes(), self.offset_address)
    }
}

/// Returns the position of `clock_gettime` in `image`, if its segment ends before `stub_position`.
fn find_entry(image: &[u8], stub_position: u64) -> Option<u64> {
    let library = ElfBytes::<AnyEndian>::minimal_parse(image).ok()?;
    let segment = library.segments()?.iter().find(|segment| segment.p_type == PT_LOAD)?;
    let (symbols, names) = library.dynamic_symbol_table().ok()??;
    let symbol = symbols
        .iter()
        .find(|symbol| matches!(names.get(symbol.st_name as usize), Ok("__vdso_clock_gettime")))?;
    (segment.p_offset + segment.p_filesz <= stub_position)
        .then(|| symbol.st_value - segment.p_vaddr + segment.p_offset)
}
