// Reads the `os`, `cpu` and `libc` of package.json from a binary, which may be cross-compiled.

const ELF_MAGIC = 0x464c457f;
const MACH_O_MAGIC = 0xfeedfacf;
const ELF_MACHINES = { 0x3e: "x64", 0xb7: "arm64" };
const MACH_O_CPU_TYPES = { 0x01000007: "x64", 0x0100000c: "arm64" };
/** The path of the dynamic loader directly follows the program headers. */
const HEADER_BYTES = 4096;

/** @param {Buffer} binary */
export function detectPlatform(binary) {
  const magic = binary.readUInt32LE(0);
  const machOCpu = magic === MACH_O_MAGIC && MACH_O_CPU_TYPES[binary.readUInt32LE(4)];
  if (machOCpu) return { os: ["darwin"], cpu: [machOCpu] };
  const elfCpu = magic === ELF_MAGIC && ELF_MACHINES[binary.readUInt16LE(18)];
  if (!elfCpu) throw new Error("the binary is not a Linux or macOS executable for x64 or arm64");
  const header = binary.subarray(0, HEADER_BYTES);
  // A static binary has no loader, and runs with any C library.
  const libc = header.includes("/ld-linux") ? "glibc" : header.includes("/ld-musl") && "musl";
  return { os: ["linux"], cpu: [elfCpu], ...(libc && { libc: [libc] }) };
}
