#include "tests/support/forged_frames.h"

#include <google/protobuf/text_format.h>

#include <limits>

#include "base/log.h"

namespace blockmap::test {
namespace {

using Draw = std::function<int()>;
using google::protobuf::FieldDescriptor;

int64_t RandomField(const Draw& draw) {
  const int byte = draw();
  if (byte < 192) return byte < 128 ? byte % 4 : byte - 129;
  return byte == 255 ? std::numeric_limits<int64_t>::max()
                     : static_cast<int64_t>(uint64_t{1} << (byte - 191));
}

std::string RandomBytes(const Draw& draw, int64_t count) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(draw() < 64 ? draw() : 0);
  return bytes;
}

// By reflection, so that a new message is forged without a change here.
std::string RandomText(const Draw& draw, const FieldDescriptor& field) {
  const std::string name = absl::StrCat(field.name());
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE: {
      std::string text = name + " {";
      for (int index = 0; index < field.message_type()->field_count(); ++index) {
        const FieldDescriptor& part = *field.message_type()->field(index);
        int count = draw() % 4 == 0 ? 0 : 1;
        if (part.is_repeated()) count = part.name() == "limbs" ? 68 * count : draw() % 3;
        for (; count > 0; --count) text += " " + RandomText(draw, part);
      }
      return text + " }";
    }
    case FieldDescriptor::CPPTYPE_STRING:
      return name + ": 'text'";
    case FieldDescriptor::CPPTYPE_BOOL:
      return absl::StrCat(name, ": ", draw() % 2);
    case FieldDescriptor::CPPTYPE_INT64:
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return absl::StrCat(name, ": ", RandomField(draw));
    case FieldDescriptor::CPPTYPE_UINT32:
    case FieldDescriptor::CPPTYPE_UINT64:
      return absl::StrCat(name, ": ", static_cast<uint32_t>(RandomField(draw)));
    default:
      return absl::StrCat(name, ": ", static_cast<int32_t>(RandomField(draw)));
  }
}

}  // namespace

std::string FrameBytes(wire::Header header, const std::string& payload) {
  if (!payload.empty()) header.payload_bytes = std::ssize(payload) - header.message_bytes;
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + payload;
}

std::string ControlBytes(const std::string& message, const std::string& attachment,
                         wire::RequestId request) {
  wire::Control control;
  CHECK(google::protobuf::TextFormat::ParseFromString(message, &control)) << message;
  return FrameBytes(
      {.message_bytes = static_cast<uint32_t>(control.ByteSizeLong()), .request = request},
      control.SerializeAsString() + attachment);
}

std::string RandomFrame(const Draw& draw) {
  const int choice = draw();
  if (choice >= 248) return RandomBytes(draw, draw());
  if (choice < 150) {
    const google::protobuf::Descriptor& control = *wire::Control::descriptor();
    const std::string text = RandomText(draw, *control.field(draw() % control.field_count()));
    const std::string attachment = RandomBytes(draw, draw() < 64 ? 4 * (draw() % 12) : 0);
    return ControlBytes(text, attachment, draw() % 8);
  }
  const wire::Header header = {
      .kind = static_cast<wire::Kind>(draw() % 11),
      .encoding = static_cast<wire::Encoding>(draw() % 3),
      .precision = static_cast<wire::Precision>(draw() < 32 ? draw() % 3 : 0),
      .message_bytes = static_cast<uint32_t>(draw() < 16 ? RandomField(draw) : 0),
      .epoch = draw() < 16 ? 0 : wire::kFirstEpoch,
      .request = static_cast<wire::RequestId>(draw() % 8),
      .block = RandomField(draw),
      .offset = RandomField(draw),
      .size = RandomField(draw),
      .shared_offset = RandomField(draw),
      .payload_bytes = draw() < 32 ? RandomField(draw) : 4 * (draw() % 12)};
  return FrameBytes(header) + RandomBytes(draw, header.payload_bytes & 255);
}

}  // namespace blockmap::test
