#include "launcher/tuner/command_lines.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "launcher/launch/params.h"

namespace blockmap::tuner {
namespace {

// Cannot be taken for a flag.
std::string PathWord(const std::filesystem::path& path) {
  return path.string().starts_with('-') ? "." / path : path;
}

std::string Placeholder(const std::string& key) { return absl::StrCat("{", key, "}"); }

// Such a dimension has its place, and the command may not know a flag of its name.
bool HasPlaceholder(const Words& command, const Stage& stage, const std::string& key) {
  const auto has_it = [placeholder = Placeholder(key)](const std::string& word) {
    return absl::StrContains(word, placeholder);
  };
  return std::ranges::any_of(command, has_it) || std::ranges::any_of(stage.launch_args, has_it) ||
         std::ranges::any_of(stage.params, [&](const auto& param) { return has_it(param.second); });
}

}  // namespace

Words TranspileWords(const Config& config, Setting setting, const std::filesystem::path& plan) {
  const Values values = config.space.ValuesOf(setting);
  Words words = {"transpile",  PathWord(config.program),
                 "--startup",  PathWord(config.startup),
                 "--pservers", values.at(kPservers),
                 "--trainers", absl::StrCat(config.trainers),
                 "--out",      PathWord(plan)};
  if (values.contains(kMinBlockSize)) {
    words.insert(words.end(), {"--min-block-size", values.at(kMinBlockSize)});
  }
  words.insert(words.end(), config.transpile_args.begin(), config.transpile_args.end());
  return words;
}

Words LaunchWords(const Config& config, const Stage& stage, Setting setting,
                  const std::filesystem::path& plan, const std::filesystem::path& log_folder) {
  const Values values = config.space.ValuesOf(setting);
  Values placeholders = {{"{log_dir}", PathWord(log_folder)}};
  for (const auto& [key, value] : values) placeholders.emplace(Placeholder(key), value);
  const auto filled = [&](const std::string& word) {
    return absl::StrReplaceAll(word, placeholders);
  };
  Words words = {"launch",
                 "--pservers",
                 values.at(kPservers),
                 "--trainers",
                 absl::StrCat(config.trainers),
                 "--log-dir",
                 PathWord(log_folder)};
  if (!plan.empty()) words.insert(words.end(), {"--plan", PathWord(plan)});
  for (const char* key : {kThreads, kTransport}) {
    if (values.contains(key)) words.insert(words.end(), {absl::StrCat("--", key), values.at(key)});
  }

  launcher::Params params;
  for (const auto& [key, value] : stage.params) params.push_back({key, filled(value)});
  for (const Dimension& dimension : config.space.dimensions()) {
    const std::string& key = dimension.key;
    if (IsParameter(key) && !HasPlaceholder(config.command, stage, key)) {
      params.push_back({key, filled(values.at(key))});
    }
  }
  if (!params.empty()) words.push_back("--params=" + launcher::ParamsText(params));

  for (const std::string& word : stage.launch_args) words.push_back(filled(word));
  words.emplace_back("--");
  for (const std::string& word : config.command) words.push_back(filled(word));
  return words;
}

Words TrialWords(const Config& config, Setting setting, const std::filesystem::path& plan,
                 const std::filesystem::path& log_folder) {
  Words words = LaunchWords(config, config.search_stage, setting, plan, log_folder);
  const auto names_folder = [](const std::string& word) {
    return word == "--checkpoints" || word.starts_with("--checkpoints=");
  };
  if (std::ranges::none_of(config.search_stage.launch_args, names_folder)) {
    words.insert(words.begin() + 1, "--no-checkpoints");
  }
  return words;
}

}  // namespace blockmap::tuner
