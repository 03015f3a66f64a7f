#include "launcher/resize/mailbox.h"

#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "base/exists.h"
#include "base/json_reader.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;
using MailJson = nlohmann::ordered_json;

constexpr const char* kMailFolder = ".resize";
constexpr const char* kLauncherLock = "launcher.lock";
constexpr const char* kAskerLock = "asker.lock";
constexpr const char* kRequestFile = "request.json";
constexpr const char* kAnswerFile = "answer.json";
constexpr int64_t kMaxMailBytes = 8 << 20;

absl::Status PostMail(const fs::path& path, const MailJson& mail) {
  const std::string text = mail.dump(-1, ' ', false, MailJson::error_handler_t::replace);
  return WriteWhole(path, [&](const fs::path& part) { return WriteFile(part, text); });
}

// Null if there is none. One that is cut short is still being copied into place.
MailJson TakeMail(const fs::path& path) {
  if (!Exists(path)) return {};
  JsonDocument mail = ReadJson(ReadFileStart(path, kMaxMailBytes).value_or(""));
  if (mail.fault) return {};
  std::error_code ignored;
  fs::remove(path, ignored);
  return std::move(mail.root);
}

std::optional<LauncherAnswer> TakeAnswer(const fs::path& path, uint64_t id) {
  const MailJson mail = TakeMail(path);
  try {
    if (mail.is_null() || mail.at("id") != id) return std::nullopt;
    if (!mail.contains("error")) return mail.at("pservers").get<std::vector<std::string>>();
    return absl::AbortedError(mail.at("error").get<std::string>());
  } catch (const MailJson::exception&) {
    return std::nullopt;
  }
}

}  // namespace

bool HasLauncher(const fs::path& folder) {
  const absl::Status taken = absl::AlreadyExistsError("");
  return FolderLock::CheckIsFree(folder / kMailFolder / kLauncherLock, taken) == taken;
}

absl::StatusOr<LauncherMailbox> LauncherMailbox::Open(const fs::path& folder) {
  const fs::path path = folder / kMailFolder;
  ASSIGN_OR_RETURN(FolderLock lock,
                   FolderLock::Take(path / kLauncherLock, BadInput("another launcher has it")));
  return LauncherMailbox(path, std::move(lock));
}

LauncherMailbox::LauncherMailbox(LauncherMailbox&& other) noexcept
    : path_(std::exchange(other.path_, {})), lock_(std::move(other.lock_)) {}

LauncherMailbox::~LauncherMailbox() {
  if (path_.empty()) return;
  lock_.reset();
  std::error_code ignored;
  for (const char* name : {kRequestFile, kAnswerFile, kLauncherLock, kAskerLock}) {
    fs::remove(path_ / name, ignored);
  }
  fs::remove(path_, ignored);
}

std::optional<LauncherRequest> LauncherMailbox::Take() const {
  using Kind = LauncherRequest::Kind;
  const MailJson mail = TakeMail(path_ / kRequestFile);
  if (mail.is_null()) return std::nullopt;
  try {
    const bool starts = mail.contains("start");
    return LauncherRequest{starts ? Kind::kStart : Kind::kSettle,
                           mail.at(starts ? "start" : "settle"), mail.at("id")};
  } catch (const MailJson::exception&) {
    return std::nullopt;
  }
}

void LauncherMailbox::Answer(const LauncherRequest& request, const LauncherAnswer& answer) const {
  MailJson mail = {{"id", request.id}};
  if (answer.ok()) {
    mail["pservers"] = *answer;
  } else {
    mail["error"] = std::string(answer.status().message());
  }
  PostMail(path_ / kAnswerFile, mail).IgnoreError();  // The asker gives up in time.
}

absl::StatusOr<LauncherClient> LauncherClient::Open(const fs::path& folder) {
  const absl::Status taken = absl::AbortedError(
      absl::StrCat("the job in ", Quote(folder.string()), " is being resized already; wait"));
  ASSIGN_OR_RETURN(FolderLock lock, FolderLock::Take(folder / kMailFolder / kAskerLock, taken));
  return LauncherClient(folder, std::move(lock));
}

LauncherAnswer LauncherClient::Ask(LauncherRequest request,
                                   std::chrono::milliseconds timeout) const {
  using Clock = std::chrono::steady_clock;
  const fs::path path = folder_ / kMailFolder;
  const absl::Status over = absl::UnavailableError("the job is over");
  if (!HasLauncher(folder_)) return over;
  std::random_device random;
  request.id = uint64_t{random()} << 20 ^ random();
  const char* const verb = request.kind == LauncherRequest::Kind::kStart ? "start" : "settle";
  RETURN_IF_ERROR(PostMail(path / kRequestFile, {{"id", request.id}, {verb, request.number}}));
  for (const Clock::time_point deadline = Clock::now() + timeout; Clock::now() < deadline;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    if (auto answer = TakeAnswer(path / kAnswerFile, request.id)) return *std::move(answer);
    if (!HasLauncher(folder_)) return over;
  }
  TakeMail(path / kRequestFile);
  return absl::DeadlineExceededError("the job's launcher has not answered within --timeout");
}

}  // namespace blockmap::launcher
