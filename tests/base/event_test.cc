#include "base/event.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "base/event_channel.h"
#include "tests/support/locations.h"

namespace blockmap::test {
namespace {

TEST(Events, EveryKindAndFieldSurvivesAStreamCutAnywhere) {
  std::vector<Event> sent;
  std::string stream;
  for (int kind = 0; kind <= static_cast<int>(Event::Kind::kFailed); ++kind) {
    sent.push_back({static_cast<Event::Kind>(kind), "pserver 0", "two\nlines, \"é\"", "trainer 1",
                    kind, int64_t{1} << 52});
    stream += EncodeEvent(sent.back());
  }
  for (const size_t piece : {size_t{1}, size_t{7}, stream.size()}) {
    EventDecoder decoder;
    std::vector<Event> received;
    for (size_t start = 0; start < stream.size(); start += piece) {
      for (const Event& event : decoder.Feed(stream.substr(start, piece)))
        received.push_back(event);
    }
    EXPECT_TRUE(received == sent) << piece;
  }
}

TEST(Events, LinesThatAreNoEventsAreSkipped) {
  const Event event = MakeEvent(Event::Kind::kWarning, "trainer 0", "real");
  const std::string noise =
      "hello\n\n[1]\n{\"kind\":3}\n\xff\n"
      R"({"kind":"new","role":"a","message":"b","unix_microseconds":1})"
      "\n" +
      std::string(100'000, '[') + "\n";
  EXPECT_TRUE(EventDecoder().Feed(noise + EncodeEvent(event)) == std::vector{event});
}

TEST(Events, AMessageThatIsNotUtf8StillArrives) {
  const Event event = MakeEvent(Event::Kind::kFailed, "trainer 0", "a\xff!");
  EXPECT_EQ(DecodeEvent(EncodeEvent(event)).value_or(Event()).message, "a\uFFFD!");
}

TEST(EventChannel, KeepsAllThatForkedWritersSendWhileNobodyReads) {
  EventReader reader = EventReader::Create().value();
  const EventWriter writer(reader.variable());
  const Event event = MakeEvent(Event::Kind::kInfo, "trainer 0", std::string(20'000, 'x'));
  const pid_t child = fork();
  for (int i = 0; i < 50; ++i) writer.Write(event);
  if (child == 0) _exit(0);
  ASSERT_EQ(waitpid(child, nullptr, 0), child);

  EXPECT_TRUE(EventDecoder().Feed(reader.ReadNew()) == std::vector(100, event));
  EXPECT_EQ(reader.ReadNew(), "");
  writer.Write(event);
  EXPECT_EQ(reader.ReadNew(), EncodeEvent(event));
}

TEST(EventChannel, NeverWritesToAnotherFileThatHasTakenItsNumber) {
  const ScratchFolder scratch;
  const EventReader reader = EventReader::Create().value();
  const EventWriter writer(reader.variable());
  const FileDescriptor file(open((scratch / "mine").c_str(), O_WRONLY | O_CREAT, 0666));
  ASSERT_EQ(dup2(file.get(), reader.descriptor()), reader.descriptor());
  const Event event = MakeEvent(Event::Kind::kStarted, "trainer 0");
  writer.Write(event);
  for (const char* rest : {"", ":", ":0:0", ":x:y"}) {
    EventWriter(absl::StrCat(file.get(), rest)).Write(event);
  }
  EXPECT_EQ(ReadFile(scratch / "mine").value(), "");
}

}  // namespace
}  // namespace blockmap::test
