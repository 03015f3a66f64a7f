#include "tests/support/mounted_folder.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <map>
#include <vector>

#include "base/files.h"
#include "base/log.h"
#include "base/status.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kMaxWriteBytes = 128 << 10;
constexpr uint64_t kCacheSeconds = 3600;  // No test outlasts it.

[[noreturn]] void Refuse(int error) { throw std::system_error(error, std::generic_category()); }

template <typename Result>
Result Checked(Result result) {
  if (result < 0) Refuse(errno);
  return result;
}

template <typename Struct>
std::string BytesOf(const Struct& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

// A request's arguments, in their order.
class Arguments {
 public:
  explicit Arguments(const char* next) : next_(next) {}

  template <typename Struct>
  Struct Take() {
    Struct value;
    std::memcpy(&value, std::exchange(next_, next_ + sizeof(value)), sizeof(value));
    return value;
  }
  const char* TakeName() { return std::exchange(next_, next_ + std::strlen(next_) + 1); }
  const char* rest() const { return next_; }

 private:
  const char* next_;
};

// A node's number is a descriptor of its file, which stays open so that it outlives its name.
class Server {
 public:
  Server(const fs::path& backing, const MountTraits& traits)
      : traits_(traits), root_(open(backing.c_str(), O_PATH)) {}

  void Serve(int device) {
    std::vector<char> request(2 * kMaxWriteBytes);
    while (read(device, request.data(), request.size()) > 0 || errno == ENOENT) {
      Arguments arguments(request.data());
      const auto in = arguments.Take<fuse_in_header>();
      if (in.opcode == FUSE_FORGET || in.opcode == FUSE_BATCH_FORGET ||
          in.opcode == FUSE_INTERRUPT) {
        continue;
      }
      fuse_out_header out = {.unique = in.unique};
      std::string reply;
      try {
        reply = Answer(in.opcode, DescriptorOf(in.nodeid), arguments);
      } catch (const std::system_error& refusal) {
        out.error = -refusal.code().value();
      }
      out.len = sizeof(out) + reply.size();
      reply.insert(0, BytesOf(out));
      // ENOENT is for a process that was killed meanwhile.
      if (write(device, reply.data(), reply.size()) < 0 && errno != ENOENT) return;
    }
  }

 private:
  int DescriptorOf(uint64_t node) const {
    return node == FUSE_ROOT_ID ? root_ : static_cast<int>(node);
  }
  static std::string PathOf(int node) { return absl::StrCat("/proc/self/fd/", node); }
  uint64_t cache_seconds() const { return traits_.caches ? kCacheSeconds : 0; }

  static fuse_attr AttributesOf(int node) {
    struct stat facts {};
    Checked(fstat(node, &facts));
    return {.ino = facts.st_ino,
            .size = static_cast<uint64_t>(facts.st_size),
            .mtime = static_cast<uint64_t>(facts.st_mtim.tv_sec),
            .mtimensec = static_cast<uint32_t>(facts.st_mtim.tv_nsec),
            .mode = facts.st_mode,
            .nlink = static_cast<uint32_t>(facts.st_nlink)};
  }

  std::string LookUp(int folder, const char* name) {
    FileDescriptor found(openat(folder, name, O_PATH | O_NOFOLLOW));
    fuse_entry_out entry = {.entry_valid = cache_seconds(), .attr_valid = cache_seconds()};
    if (found.get() < 0) return BytesOf(entry);  // Node 0 means that the name is absent.
    entry.attr = AttributesOf(found.get());
    if (!nodes_.contains(entry.attr.ino)) nodes_[entry.attr.ino] = found.Release();
    entry.nodeid = nodes_[entry.attr.ino];
    return BytesOf(entry);
  }

  static std::string Opened(int file) {
    return BytesOf(fuse_open_out{.fh = static_cast<uint64_t>(Checked(file))});
  }

  std::string Write(const fuse_write_in& in, const char* bytes) const {
    const int file = static_cast<int>(in.fh);
    if (traits_.is_object_store && in.offset != AttributesOf(file).size) Refuse(EINVAL);
    const ssize_t written = Checked(pwrite(file, bytes, in.size, static_cast<off_t>(in.offset)));
    return BytesOf(fuse_write_out{.size = static_cast<uint32_t>(written)});
  }

  void Rename(int folder, Arguments& arguments) const {
    const int to = DescriptorOf(arguments.Take<fuse_rename_in>().newdir);
    const char* name = arguments.TakeName();
    if (traits_.is_object_store) Refuse(ENOSYS);
    if (!traits_.renames_folders && fs::is_directory(fs::path(PathOf(folder)) / name)) {
      Refuse(EMFILE);
    }
    Checked(renameat(folder, name, to, arguments.TakeName()));
  }

  std::string ListNext(const fuse_read_in& in) const {
    const std::vector<std::string>& names = listings_[in.fh];
    if (in.offset >= names.size()) return "";
    const std::string& name = names[in.offset];
    // A fuse_dirent, whose type is left unknown.
    std::string entry = BytesOf(uint64_t{1}) + BytesOf(in.offset + 1) +
                        BytesOf(static_cast<uint32_t>(name.size())) + BytesOf(uint32_t{0}) + name;
    entry.resize(FUSE_DIRENT_ALIGN(entry.size()));
    return entry;
  }

  std::string Answer(uint32_t operation, int node, Arguments& arguments) {
    switch (operation) {
      case FUSE_INIT:
        // Unless it is told that we do the locking, the kernel does it within the host.
        return BytesOf(fuse_init_out{.major = FUSE_KERNEL_VERSION,
                                     .minor = FUSE_KERNEL_MINOR_VERSION,
                                     .flags = traits_.has_flock ? 0U : FUSE_FLOCK_LOCKS,
                                     .max_write = kMaxWriteBytes});
      case FUSE_LOOKUP:
        return LookUp(node, arguments.TakeName());
      case FUSE_SETATTR:
        if (const auto in = arguments.Take<fuse_setattr_in>(); (in.valid & FATTR_SIZE) != 0) {
          if (traits_.is_object_store) Refuse(EPERM);
          Checked(truncate(PathOf(node).c_str(), static_cast<off_t>(in.size)));
        }
        [[fallthrough]];
      case FUSE_GETATTR:
        return BytesOf(fuse_attr_out{.attr_valid = cache_seconds(), .attr = AttributesOf(node)});
      case FUSE_MKDIR: {
        const mode_t mode = arguments.Take<fuse_mkdir_in>().mode;
        Checked(mkdirat(node, arguments.rest(), mode));
        return LookUp(node, arguments.rest());
      }
      case FUSE_CREATE: {
        const auto in = arguments.Take<fuse_create_in>();
        const int flags = static_cast<int>(in.flags) | (traits_.is_object_store ? O_EXCL : 0);
        const std::string opened = Opened(openat(node, arguments.rest(), flags, in.mode));
        return LookUp(node, arguments.rest()) + opened;
      }
      case FUSE_OPEN: {
        const int access = static_cast<int>(arguments.Take<fuse_open_in>().flags) & O_ACCMODE;
        if (traits_.is_object_store && access != O_RDONLY) Refuse(EPERM);
        return Opened(open(PathOf(node).c_str(), access));
      }
      case FUSE_READ: {
        const auto in = arguments.Take<fuse_read_in>();
        std::string bytes(in.size, '\0');
        bytes.resize(Checked(
            pread(static_cast<int>(in.fh), bytes.data(), in.size, static_cast<off_t>(in.offset))));
        return bytes;
      }
      case FUSE_WRITE: {
        const auto in = arguments.Take<fuse_write_in>();
        return Write(in, arguments.rest());
      }
      case FUSE_RELEASE:
        close(static_cast<int>(arguments.Take<fuse_release_in>().fh));
        return "";
      case FUSE_UNLINK:
        if (!traits_.removes_files) Refuse(EPERM);
        Checked(unlinkat(node, arguments.TakeName(), 0));
        return "";
      case FUSE_RMDIR:
        Checked(unlinkat(node, arguments.TakeName(), AT_REMOVEDIR));
        if (traits_.is_object_store) Refuse(EPERM);  // Its folders go by themselves.
        return "";
      case FUSE_RENAME:
        Rename(node, arguments);
        return "";
      case FUSE_OPENDIR:
        listings_.push_back(NamesIn(PathOf(node)).value());
        return BytesOf(fuse_open_out{.fh = listings_.size() - 1});
      case FUSE_READDIR:
        return ListNext(arguments.Take<fuse_read_in>());
      case FUSE_RELEASEDIR:
        return "";
      default:  // The kernel takes this for success where it can, as for a sync.
        Refuse(ENOSYS);
    }
  }

  const MountTraits traits_;
  const int root_;
  std::map<uint64_t, int> nodes_;  // By inode number.
  std::vector<std::vector<std::string>> listings_;
};

absl::Status Lacking(const char* what) {
  return absl::UnavailableError(absl::StrCat("mounting a FUSE file system needs ", what, ": ",
                                             std::generic_category().message(errno)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<MountedFolder>> MountedFolder::Mount(const fs::path& backing,
                                                                    const fs::path& view,
                                                                    const MountTraits& traits) {
  fs::create_directories(backing);
  fs::create_directories(view);
  const FileDescriptor device(open("/dev/fuse", O_RDWR | O_CLOEXEC));
  if (device.get() < 0) return Lacking("/dev/fuse");
  const std::string options = absl::StrCat(
      "fd=", device.get(), ",rootmode=40000,user_id=", getuid(), ",group_id=", getgid());
  if (unshare(CLONE_NEWNS) != 0 ||
      mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
      mount("test", view.c_str(), "fuse", traits.is_read_only ? MS_RDONLY : 0, options.c_str()) !=
          0) {
    return Lacking("CAP_SYS_ADMIN");
  }
  const pid_t server = fork();
  CHECK_GE(server, 0);
  if (server > 0) return std::unique_ptr<MountedFolder>(new MountedFolder(view, server));
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // It must not keep the test's sockets and locks.
  constexpr int kDevice = 3;
  dup2(device.get(), kDevice);
  closefrom(kDevice + 1);
  Server(backing, traits).Serve(kDevice);
  _exit(0);
}

MountedFolder::~MountedFolder() {
  umount2(view_.c_str(), MNT_DETACH);
  kill(server_, SIGKILL);
  waitpid(server_, nullptr, 0);
}

}  // namespace blockmap::test
