// Who declares, reads and writes each variable of a program's top block.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/string_view.h"
#include "plan/program/program.h"
#include "transpiler/verify/faults.h"

namespace blockmap::verify {

// Ascending positions of ops in the top block. An op stands for its sub-blocks too, and counts
// once.
using Positions = absl::InlinedVector<int, 4>;

struct Usage {
  const Var* var = nullptr;  // Null if the top block does not declare it.
  Positions readers;
  Positions writers;

  bool WrittenBefore(int position) const { return !writers.empty() && writers.front() < position; }
  // -1 if there is none.
  int last_writer() const { return writers.empty() ? -1 : writers.back(); }
};

// A view of one program file, which reports faults under that file's name.
class ProgramIndex {
 public:
  // `program` has passed CheckStructure. It and `faults` outlive the index.
  ProgramIndex(absl::string_view stem, const Program& program, Faults& faults);
  // Takes the ops and variables of `blocks`, in that order, as if they stood in the top block.
  ProgramIndex(absl::string_view stem, const Program& program, std::span<const int> blocks,
               Faults& faults);

  const std::string& file() const { return file_; }
  const Program& program() const { return program_; }
  const Op& op(int position) const { return *ops_[position].op; }
  int block_at(int position) const { return ops_[position].block; }
  int op_count() const { return static_cast<int>(ops_.size()); }

  // An empty Usage for a name that the program does not know.
  const Usage& operator[](absl::string_view name) const;

  // "op 12 (sgd)".
  std::string OpText(int position) const;

  template <typename... Pieces>
  void Fault(const Pieces&... pieces) const {
    faults_.Add(file_, pieces...);
  }
  bool full() const { return faults_.full(); }

  // The declaration of the tensor `name`, or null after a fault that says there is none.
  const Var* ExpectTensor(absl::string_view name) const;
  // The same, with a further fault if its type or shape is another.
  const Var* ExpectTensor(absl::string_view name, absl::string_view dtype,
                          std::span<const int64_t> shape) const;
  // The one argument of a slot of the op at `position`, or null after a fault.
  const std::string* ExpectInput(int position, absl::string_view slot) const;
  const std::string* ExpectOutput(int position, absl::string_view slot) const;
  // Faults each op of ours that is in a sub-block or is not among `allowed`.
  void ExpectOwnOpsAmong(std::span<const char* const> allowed) const;

 private:
  class Scopes;
  struct Placed {
    const Op* op;
    int block;
  };

  void NoteUses(const Op& op, int block, int position, const Scopes& scopes);
  const std::string* ExpectOne(int position, absl::string_view slot,
                               std::span<const std::string> args) const;

  std::string file_;
  const Program& program_;
  Faults& faults_;
  std::vector<Placed> ops_;
  absl::flat_hash_map<absl::string_view, Usage> usages_;
};

}  // namespace blockmap::verify
