// Transpile options with a table configuration that is given as text.
#pragma once

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status.h"
#include "blockmap/transpile.h"
#include "tests/support/locations.h"

namespace blockmap::test {

class TableOptions {
 public:
  // `settings` are the members of the table's object.
  explicit TableOptions(const std::string& settings, TranspileOptions options = {},
                        const std::string& table = "t")
      : options_(std::move(options)) {
    options_.table_config = folder_ / "tables.json";
    const std::string text = absl::StrCat(R"({"tables": {")", table, R"(": {)", settings, "}}}");
    CHECK(WriteFile(options_.table_config, text).ok());
  }

  const TranspileOptions& get() const { return options_; }

 private:
  ScratchFolder folder_;
  TranspileOptions options_;
};

}  // namespace blockmap::test
