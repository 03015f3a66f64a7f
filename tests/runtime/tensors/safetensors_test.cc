#include "runtime/tensors/safetensors.h"

#include <gmock/gmock.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "runtime/checkpoint/initial_values.h"
#include "runtime/tensors/paddle_files.h"
#include "runtime/trainer/feed.h"
#include "tests/support/locations.h"
#include "tests/support/long_text.h"
#include "tests/support/refusal.h"

namespace blockmap {
namespace {

using proto::VarType;
using test::Refusal;
using testing::HasSubstr;

class Safetensors : public testing::Test {
 protected:
  // Element i of each tensor is the int32 i.
  absl::Status WriteCounting(const std::vector<TensorHeading>& headings) {
    return WriteTensorFile(path_, headings, [](size_t, int64_t offset, std::span<std::byte> to) {
      for (size_t at = 0; at < to.size(); at += 4, ++offset) std::memcpy(&to[at], &offset, 4);
      return absl::OkStatus();
    });
  }

  std::string RefusalOf(const std::string& bytes) {
    EXPECT_TRUE(WriteFile(path_, bytes).ok());
    return Refusal(TensorFile::Open(path_));
  }

  static std::string WithLength(const std::string& header) {
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), 8) + header;
  }

  test::ScratchFolder scratch_;
  std::filesystem::path path_ = scratch_ / "file.safetensors";
};

TEST_F(Safetensors, ReadsWhatThePythonLibraryWrote) {
  const TensorFile file =
      TensorFile::Open(test::SourcePath("examples/digits/held_out.safetensors")).value();
  EXPECT_EQ(file.tensors().size(), 2);
  EXPECT_EQ(file.tensors().at("image").shape, (Shape{360, 64}));
  EXPECT_EQ(file.tensors().at("label").dtype, VarType::INT64);
  EXPECT_EQ(file.tensors().at("label").bytes[8], std::byte{5});
}

TEST_F(Safetensors, ATensorOfSeveralPiecesComesBackWhole) {
  constexpr int32_t kCount = 2'100'000;
  ASSERT_TRUE(WriteCounting({{"long \"é\"", VarType::INT32, {kCount}},
                             {"scalar", VarType::INT32, {}},
                             {"empty", VarType::INT32, {0, 3}}})
                  .ok());
  const TensorFile file = TensorFile::Open(path_).value();
  EXPECT_EQ(file.tensors().at("scalar").bytes.size(), 4);
  EXPECT_EQ(file.tensors().at("empty").shape, (Shape{0, 3}));
  int32_t last = 0;
  std::memcpy(&last, file.tensors().at("long \"é\"").bytes.last(4).data(), 4);
  EXPECT_EQ(last, kCount - 1);
}

TEST_F(Safetensors, AFailedWriteLeavesTheOldFileAndNoOther) {
  ASSERT_TRUE(WriteCounting({{"old", VarType::INT32, {2}}}).ok());
  const auto fail = [](size_t, int64_t, std::span<std::byte>) {
    return absl::AbortedError("gone");
  };
  EXPECT_TRUE(absl::IsAborted(WriteTensorFile(path_, {{"new", VarType::INT32, {2}}}, fail)));
  EXPECT_TRUE(TensorFile::Open(path_).value().tensors().contains("old"));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch_.path()), {}), 1);
}

TEST_F(Safetensors, EveryTruncationIsRefused) {
  ASSERT_TRUE(WriteCounting({{"a", VarType::INT32, {2}}, {"b", VarType::INT32, {3}}}).ok());
  const std::string whole = ReadFile(path_).value();
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(RefusalOf(whole.substr(0, size)), HasSubstr("file.safetensors")) << size;
  }
}

TEST_F(Safetensors, OtherFilesAreRefusedWithTheCause) {
  const auto entry = [](const std::string& fields) {
    return WithLength(R"({"x":{)" + fields + "}}") + "12345678";
  };
  EXPECT_THAT(RefusalOf("x,y\n1,2\n3,4\n"), HasSubstr("not a safetensors file"));
  EXPECT_THAT(RefusalOf("\x93NUMPY and more"), HasSubstr("a NumPy or zip file"));
  EXPECT_THAT(RefusalOf(WithLength("{oops")), HasSubstr("not JSON"));
  EXPECT_THAT(RefusalOf(entry(R"("dtype":"F32","shape":[3],"data_offsets":[0,8])")),
              HasSubstr("tensor 'x': it is float32 [3] but has 8 bytes"));
  EXPECT_THAT(RefusalOf(entry(R"("dtype":"F32","shape":[-2],"data_offsets":[0,8])")),
              HasSubstr("damaged"));
  EXPECT_THAT(RefusalOf(entry(R"("dtype":"F31","shape":[2],"data_offsets":[8,0])")),
              HasSubstr("it is 'F31' [2] but has -8 bytes"));
  EXPECT_THAT(RefusalOf(entry(R"("dtype":"F32","shape":[1],"data_offsets":[0,4])")),
              HasSubstr("leave bytes over"));
  EXPECT_THAT(Refusal(TensorFile::Open(scratch_.path())), HasSubstr("a folder"));
}

TEST_F(Safetensors, ATensorOfANewerTypeIsRefusedOnlyWhereItIsUsed) {
  // Two elements of F4 share a byte.
  const std::string bytes = WithLength(R"({"scale":{"dtype":"F4","shape":[6],"data_offsets":[0,3]},
      "x":{"dtype":"I8","shape":[2,1],"data_offsets":[3,5]}})") +
                            "sssab";
  ASSERT_TRUE(WriteFile(path_, bytes).ok());
  const Feed feed = Feed::Open(path_, {{"x", VarType::INT8, {-1, 1}}}).value();
  EXPECT_EQ(feed.samples(), 2);
  EXPECT_EQ(feed.file().tensors().at("x").bytes[1], std::byte{'b'});

  const std::string unknown = "tensor 'scale': it is of a type that blockmap does not know";
  EXPECT_THAT(Refusal(Feed::Open(path_, {{"scale", VarType::FP32, {-1}}})), HasSubstr(unknown));
  const BlockMap map = {.persistables = {{.name = "scale", .shape = {6}, .dtype = "float32"}}};
  EXPECT_THAT(Refusal(OpenInitialValues(path_, map)), HasSubstr(unknown));
  EXPECT_THAT(Refusal(TensorFile::FromBytes(bytes)), HasSubstr("its type is unknown"));
}

TEST_F(Safetensors, AHeaderHasLimits) {
  const std::string empty = R"({"dtype":"U8","shape":[0],"data_offsets":[0,0]})";
  EXPECT_THAT(RefusalOf(WithLength(R"({"x":)" + std::string(1000, '['))),
              HasSubstr("field x is nested more than 32 deep"));
  EXPECT_THAT(RefusalOf(WithLength(R"({"x":[)" + test::Repeated("0,", 2'000'000))),
              HasSubstr("limit of 2000000 values"));
  EXPECT_THAT(RefusalOf(WithLength(R"({"x":{"dtype":"U8","data_offsets":[0,0],"shape":[)" +
                                   test::Repeated("1,", 256) + "0]}}")),
              HasSubstr("more than 256 dimensions"));
  EXPECT_THAT(RefusalOf(WithLength(absl::StrCat(R"({"x":)", empty, R"(,"x":)", empty, "}"))),
              HasSubstr("tensor 'x': the header lists it twice"));
  EXPECT_THAT(RefusalOf(WithLength(R"({"x":7})")), HasSubstr("tensor 'x': its entry"));
  EXPECT_THAT(Refusal(TensorFile::FromBytes(WithLength("{    }"), /*max_header_bytes=*/5)),
              HasSubstr("its header has 6 bytes, and the limit is 5"));
  const std::string many = test::Numbered(R"("t#":)" + empty, 100'000, ",");
  EXPECT_EQ(TensorFile::FromBytes(WithLength("{" + many + "}"))->tensors().size(), 100'000);
}

TEST(PaddleFiles, ATensorHasFewLevelsOfSequences) {
  const auto with_levels = [](uint64_t levels) {
    std::string bytes(4 + 8 + 8 * levels + 4, '\0');
    std::memcpy(&bytes[4], &levels, 8);
    bytes += std::string("\2\0\0\0\x08\x05", 6) + "1234";  // A float32 of no dimensions.
    return ParsePaddleTensor(std::as_bytes(std::span(bytes))).ok();
  };
  EXPECT_TRUE(with_levels(256));
  EXPECT_FALSE(with_levels(257));
}

TEST_F(Safetensors, InitialValuesMustFitThePersistables) {
  const BlockMap map = {.variables = {{.name = "w"}},
                        .persistables = {{.name = "w", .shape = {2, 3}, .dtype = "float32"}}};
  const auto open = [&](const TensorHeading& heading) {
    EXPECT_TRUE(WriteCounting({heading}).ok());
    return OpenInitialValues(path_, map);
  };
  EXPECT_TRUE(open({"w", VarType::FP32, {2, 3}}).ok());
  EXPECT_THAT(Refusal(open({"w", VarType::FP32, {3, 2}})), HasSubstr("transpose it"));
  EXPECT_THAT(Refusal(open({"w", VarType::INT32, {2, 3}})), HasSubstr("astype('float32')"));
  EXPECT_THAT(Refusal(open({"W", VarType::FP32, {2, 3}})),
              HasSubstr("named 'W'; rename or remove it. Parameters that the file lacks: 'w'"));
}

}  // namespace
}  // namespace blockmap
