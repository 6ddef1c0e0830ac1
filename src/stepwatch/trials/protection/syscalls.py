"""Linux's system calls that name a file: their numbers, and the meaning of their arguments."""

import os
import platform
from typing import NamedTuple

# For each processor, the number by which the kernel knows it, and its column in the tables below.
PROCESSORS = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR = -100, 0x100, 0x200
AT_SYMLINK_FOLLOW, AT_EMPTY_PATH, RENAME_NOREPLACE = 0x400, 0x1000, 1
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Syscall(NamedTuple):
    numbers: tuple[int, int | None]  # on x86_64, and on aarch64 if it exists there
    action: str  # the method of `Answers` that handles it
    arguments: str  # their names, in order. `folder` is the descriptor that `path` starts from.
    follows: bool = True  # whether it follows a link at the end of its path


HANDLED = {
    "open": Syscall((2, None), "open", "path flags mode"),
    "openat": Syscall((257, 56), "open", "folder path flags mode"),
    "creat": Syscall((85, None), "open", "path mode"),
    "stat": Syscall((4, None), "stat", "path buffer"),
    "lstat": Syscall((6, None), "stat", "path buffer", follows=False),
    "newfstatat": Syscall((262, 79), "stat", "folder path buffer at_flags"),
    "statx": Syscall((332, 291), "stat", "folder path at_flags mask buffer"),
    "statfs": Syscall((137, 43), "stat", "path buffer"),
    "access": Syscall((21, None), "access", "path mode"),
    "faccessat": Syscall((269, 48), "access", "folder path mode"),
    "faccessat2": Syscall((439, 439), "access", "folder path mode at_flags"),
    "readlink": Syscall((89, None), "readlink", "path buffer size", follows=False),
    "readlinkat": Syscall((267, 78), "readlink", "folder path buffer size", follows=False),
    "getdents64": Syscall((217, 61), "list_folder", "folder buffer size"),
    "chdir": Syscall((80, 49), "chdir", "path"),
    "execve": Syscall((59, 221), "execute", "path"),
    "execveat": Syscall((322, 281), "execute", "folder path argv variables at_flags"),
    "getxattr": Syscall((191, 8), "read_attributes", "path"),
    "lgetxattr": Syscall((192, 9), "read_attributes", "path", follows=False),
    "listxattr": Syscall((194, 11), "read_attributes", "path"),
    "llistxattr": Syscall((195, 12), "read_attributes", "path", follows=False),
    "mkdir": Syscall((83, None), "mkdir", "path mode", follows=False),
    "mkdirat": Syscall((258, 34), "mkdir", "folder path mode", follows=False),
    "rmdir": Syscall((84, None), "remove", "path", follows=False),
    "unlink": Syscall((87, None), "remove", "path", follows=False),
    "unlinkat": Syscall((263, 35), "remove", "folder path at_flags", follows=False),
    "rename": Syscall((82, None), "rename", "path new_path", follows=False),
    "renameat": Syscall((264, 38), "rename", "folder path new_folder new_path", follows=False),
    "renameat2": Syscall(
        (316, 276), "rename", "folder path new_folder new_path flags", follows=False
    ),
    "link": Syscall((86, None), "link", "path new_path", follows=False),
    "linkat": Syscall((265, 37), "link", "folder path new_folder new_path at_flags", follows=False),
    "symlink": Syscall((88, None), "symlink", "target path", follows=False),
    "symlinkat": Syscall((266, 36), "symlink", "target folder path", follows=False),
    "truncate": Syscall((76, 45), "truncate", "path size"),
    "chmod": Syscall((90, None), "chmod", "path mode"),
    "fchmod": Syscall((91, 52), "chmod", "folder mode"),
    "fchmodat": Syscall((268, 53), "chmod", "folder path mode"),
    "utimensat": Syscall((280, 88), "set_times", "folder path times at_flags"),
    "utime": Syscall((132, None), "ignore_change", "path"),
    "utimes": Syscall((235, None), "ignore_change", "path"),
    "futimesat": Syscall((261, None), "ignore_change", "folder path"),
    "chown": Syscall((92, None), "ignore_change", "path"),
    "fchown": Syscall((93, 55), "ignore_change", "folder"),
    "lchown": Syscall((94, None), "ignore_change", "path", follows=False),
    "fchownat": Syscall((260, 54), "ignore_change", "folder path owner group at_flags"),
    "setxattr": Syscall((188, 5), "write_attributes", "path"),
    "lsetxattr": Syscall((189, 6), "write_attributes", "path", follows=False),
    "fsetxattr": Syscall((190, 7), "write_attributes", "folder"),
    "removexattr": Syscall((197, 14), "write_attributes", "path"),
    "lremovexattr": Syscall((198, 15), "write_attributes", "path", follows=False),
    "fremovexattr": Syscall((199, 16), "write_attributes", "folder"),
    "mknod": Syscall((133, None), "mknod", "path mode", follows=False),
    "mknodat": Syscall((259, 33), "mknod", "folder path mode", follows=False),
    "bind": Syscall((49, 200), "bind", "socket address size"),
}
# These would reach a file without our seeing it, or change what a path means. They fail as on a
# kernel that lacks them, and so does every call from FIRST_UNKNOWN on. Libraries then use others.
UNAVAILABLE = {
    "openat2": (437, 437),
    "io_uring_setup": (425, 425),
    "open_by_handle_at": (304, 265),
    "mount": (165, 40),
    "umount2": (166, 39),
    "move_mount": (429, 429),
    "mount_setattr": (442, 442),
    "pivot_root": (155, 41),
    "chroot": (161, 51),
    "setns": (308, 268),
}
FIRST_UNKNOWN = 451
SECCOMP = (317, 277)


def number_here(numbers: tuple[int, int | None]) -> int | None:
    """A call's number on this machine's processor, or None if it has no such call."""
    _, column = PROCESSORS[platform.machine()]
    return numbers[column]
