//! An emulated machine with Debian's kernel, and soft-RoCE as its RDMA card.
//!
//! It sees this machine's files, read-only, and has no network to the outside.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::{Lab, peers};
use crate::shell::{output, run};

pub const DEVICE: &str = "rxe0";
const MODULES: [&str; 7] =
    ["virtio_pci", "9pnet_virtio", "9p", "dummy", "crc32_generic", "rdma_rxe", "rdma_ucm"];
const PASSED: &str = "the guest's script has passed";

const MOUNTS: &str = "
/busybox mkdir /host
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sys /host/sys
/busybox mount -t devtmpfs dev /host/dev
/busybox mkdir /host/dev/shm
/busybox mount -t tmpfs shm /host/dev/shm
";
const SET_UP: &str = "
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/dev/shm HOME=/dev/shm
ulimit -n 65536
ulimit -l unlimited
ip link set lo up
ip link add roce0 mtu 9000 type dummy
ip address add 10.9.0.1/24 dev roce0
ip link set roce0 up
rdma link add rxe0 type rxe netdev roce0
uname -r
";

fn folder() -> PathBuf {
    peers::cache().join("guest")
}

fn release(root: &Path) -> Result<String> {
    let entry = fs::read_dir(root.join("lib/modules"))?.next().context("no kernel")??;
    Ok(entry.file_name().to_string_lossy().into())
}

/// Unpacks the kernel and BusyBox from Debian's archive. Nothing is installed on this machine.
pub fn install() -> Result<()> {
    if folder().exists() {
        return Ok(());
    }
    fs::create_dir_all(peers::cache())?;
    let draft = tempfile::tempdir_in(peers::cache())?;
    let depends = output(Command::new("apt-cache").args(["depends", "linux-image-amd64"]))?;
    let kernel = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
    let packages = [kernel.context("apt knows no kernel; run apt-get update")?, "busybox-static"];
    run(Command::new("apt-get").args(["-qq", "download"]).args(packages).current_dir(&draft))?;
    let root = draft.path().join("root");
    for package in Vec::from_iter(fs::read_dir(&draft)?) {
        run(Command::new("dpkg-deb").arg("-x").arg(package?.path()).arg(&root))?;
    }
    run(Command::new("depmod").arg("-b").arg(&root).arg(release(&root)?))?;
    Ok(fs::rename(root, folder())?)
}

/// Boots the guest, and fails unless every line of the shell's `script` succeeds there.
pub fn run_script(lab: &Lab, script: &str) -> Result<()> {
    let (release, files) = (release(&folder())?, lab.scratch.join("initramfs"));
    fs::create_dir(&files)?;
    fs::copy(folder().join("bin/busybox"), files.join("busybox"))?;
    let mut modprobe = Command::new("modprobe");
    modprobe.arg("-d").arg(folder()).args(["-S", &release, "--show-depends", "-a"]).args(MODULES);
    let mut init = "#!/busybox sh\n".to_owned();
    for line in output(&mut modprobe)?.lines() {
        let module = line.strip_prefix("insmod ").and_then(|it| it.split_inclusive(".ko").next());
        let Some(module) = module.map(Path::new) else { continue };
        let name = module.file_name().context("a module has no name")?;
        if !files.join(name).exists() {
            fs::copy(module, files.join(name))?;
            init += &format!("/busybox insmod /{}\n", name.display());
        }
    }
    init += MOUNTS;
    init +=
        "/busybox chroot /host /bin/bash -ec \"$(/busybox cat /script)\"\n/busybox poweroff -f\n";
    fs::write(files.join("init"), init)?;
    fs::set_permissions(files.join("init"), Permissions::from_mode(0o755))?;
    fs::write(files.join("script"), format!("{SET_UP}{script}\necho \"{PASSED}\"\n"))?;
    let pack = "ls | ./busybox cpio -o -H newc > ../initrd";
    run(Command::new("sh").args(["-c", pack]).current_dir(&files))?;

    let mut qemu = Command::new("qemu-system-x86_64");
    // Without KVM, which inside another virtual machine may open and then never start the guest.
    qemu.args("-accel tcg -cpu max -smp 1 -m 8G -nodefaults -nic none -display none".split(' '));
    qemu.args(["-serial", "stdio", "-no-reboot", "-append", "console=ttyS0 quiet panic=-1"]);
    qemu.arg("-kernel").arg(folder().join(format!("boot/vmlinuz-{release}")));
    qemu.arg("-initrd").arg(lab.scratch.join("initrd")).arg("-virtfs");
    qemu.arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap");
    let mut guest = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut has_passed = false;
    for line in BufReader::new(guest.stdout.take().context("no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        has_passed |= line == PASSED;
        println!("{line}");
    }
    ensure!(guest.wait()?.success() && has_passed, "the guest's script failed");
    Ok(())
}
