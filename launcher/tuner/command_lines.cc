#include "launcher/tuner/command_lines.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace blockmap::tuner {
namespace {

// In the syntax of --params, where backslashes are special only before a comma.
std::string ParamsText(const std::vector<std::pair<std::string, std::string>>& params) {
  std::string text;
  const auto add_comma = [&](const char* comma) {
    text.append(text.size() - (text.find_last_not_of('\\') + 1), '\\').append(comma);
  };
  for (const auto& [key, value] : params) {
    if (!text.empty()) add_comma(",");
    absl::StrAppend(&text, key, ":");
    for (const char letter : value) {
      if (letter == ',') {
        add_comma("\\,");
      } else {
        text += letter;
      }
    }
  }
  return text;
}

// Cannot be taken for a flag.
std::string PathWord(const std::filesystem::path& path) {
  return path.string().starts_with('-') ? "." / path : path;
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
  const auto filled = [&](const std::string& word) {
    return absl::StrReplaceAll(word, {{"{log_dir}", PathWord(log_folder)}});
  };
  const Values values = config.space.ValuesOf(setting);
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

  auto params = stage.params;
  for (const Dimension& dimension : config.space.dimensions()) {
    if (IsParameter(dimension.key)) params.emplace_back(dimension.key, values.at(dimension.key));
  }
  for (auto& param : params) param.second = filled(param.second);
  if (!params.empty()) words.push_back("--params=" + ParamsText(params));

  for (const std::string& word : stage.launch_args) words.push_back(filled(word));
  words.emplace_back("--");
  for (const std::string& word : config.command) words.push_back(filled(word));
  return words;
}

}  // namespace blockmap::tuner
