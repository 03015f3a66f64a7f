// Folders that imitate /proc and /sys on hosts and in containers.
#include "runtime/memory/cgroup.h"

#include <gtest/gtest.h>

#include <fstream>
#include <string>

#include "tests/support/locations.h"

namespace blockmap::test {
namespace {

constexpr const char* kV2Mount = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";
constexpr const char* kV1Unlimited = "9223372036854771712\n";

class Cgroup : public ::testing::Test {
 protected:
  void Write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }
  void Join(const std::string& groups, const std::string& mounts) const {
    Write("proc/self/cgroup", groups);
    Write("proc/self/mountinfo", "24 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts);
  }
  void Set(const std::string& file, const std::string& text) const {
    Write("sys/fs/cgroup/" + file, text);
  }
  std::optional<int64_t> Bytes() const { return CgroupAvailableBytes(root_.path()); }
  std::optional<int64_t> Cores() const { return CgroupCores(root_.path()); }

  const ScratchFolder root_;
};

TEST_F(Cgroup, ThereIsNoLimitWithoutTheFiles) {
  EXPECT_EQ(Bytes(), std::nullopt);
  EXPECT_EQ(Cores(), std::nullopt);
  Join("nonsense\n\n", kV2Mount);
  Set("memory.max", "1000\n");
  EXPECT_EQ(Bytes(), std::nullopt);
}

TEST_F(Cgroup, V2LeavesTheLeastOfAnyGroupAbove) {
  Join("0::/pod/a:b\n", kV2Mount);
  Set("pod/a:b/memory.max", "max\n");
  Set("pod/a:b/memory.high", "max\n");
  EXPECT_EQ(Bytes(), std::nullopt);
  Set("pod/a:b/memory.max", "1000\n");
  Set("pod/a:b/memory.stat", "anon 100\nfile 850\nshmem 50\nanon_thp 7\n");
  EXPECT_EQ(Bytes(), 850);
  // The higher limit is the nearer one, since a sibling shares it.
  Set("pod/memory.max", "2000\n");
  Set("pod/memory.stat", "anon 1500\nshmem 50\n");
  EXPECT_EQ(Bytes(), 450);
  Set("pod/memory.high", "1200\n");
  EXPECT_EQ(Bytes(), 0);
}

TEST_F(Cgroup, V2QuotasAreRoundedUpAndTheLeastCounts) {
  Join("0::/pod/job\n", kV2Mount);
  Set("pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(Cores(), std::nullopt);
  Set("pod/job/cpu.max", "400000 100000\n");
  EXPECT_EQ(Cores(), 4);
  Set("pod/cpu.max", "125000 50000\n");
  EXPECT_EQ(Cores(), 3);
  Set("cpu.max", "1000 100000\n");
  EXPECT_EQ(Cores(), 1);
}

TEST_F(Cgroup, V1ControllersAreFoundBesideAnEmptyV2) {
  Join("5:cpuset:/other\n4:memory:/slurm/job\n3:cpu,cpuacct:/slurm\n0::/\n",
       "31 24 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
       "32 24 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
       "33 24 0:29 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
       "34 24 0:30 / /sys/fs/cgroup/my\\040memory rw - cgroup cgroup rw,memory\n");
  Set("my memory/slurm/job/memory.limit_in_bytes", kV1Unlimited);
  Set("cpu,cpuacct/slurm/cpu.cfs_quota_us", "-1\n");
  Set("cpu,cpuacct/slurm/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(Bytes(), std::nullopt);
  EXPECT_EQ(Cores(), std::nullopt);
  Set("my memory/slurm/memory.limit_in_bytes", "1000\n");
  Set("my memory/slurm/memory.stat", "rss 0\ntotal_cache 600\ntotal_rss 300\ntotal_shmem 100\n");
  Set("cpu,cpuacct/slurm/cpu.cfs_quota_us", "150000\n");
  EXPECT_EQ(Bytes(), 600);
  EXPECT_EQ(Cores(), 2);
  Set("my memory/slurm/memory.use_hierarchy", "0\n");
  EXPECT_EQ(Bytes(), std::nullopt);
}

TEST_F(Cgroup, AV1ContainerHasOnlyItsOwnGroupMounted) {
  Join("4:memory:/pod/box\n",
       "34 24 0:30 /pod/box /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
       "35 24 0:30 /pod/bo /sys/fs/cgroup/another ro - cgroup cgroup rw,memory\n");
  Set("another/memory.limit_in_bytes", "1\n");
  Set("memory/memory.limit_in_bytes", "1000\n");
  Set("memory/memory.stat", "total_rss 300\n");
  EXPECT_EQ(Bytes(), 700);
  Set("memory/memory.stat", "hierarchical_memory_limit 500\ntotal_rss 300\n");
  EXPECT_EQ(Bytes(), 200);
}

TEST_F(Cgroup, AV2ContainerSeesItsOwnGroupAsTheRoot) {
  Join("0::/\n", kV2Mount);
  Set("memory.max", "1000\n");
  EXPECT_EQ(Bytes(), 1000);
  // A process that has entered only the container's namespaces is not under its limit.
  Join("0::/../session\n", kV2Mount);
  EXPECT_EQ(Bytes(), std::nullopt);
}

}  // namespace
}  // namespace blockmap::test
