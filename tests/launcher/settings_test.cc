// What users type or export to start a process.
#include <gmock/gmock.h>

#include <map>

#include "launcher/job/duration.h"
#include "launcher/job/membership.h"
#include "tests/support/refusal.h"

namespace blockmap::launcher {
namespace {

using test::Refusal;
using ::testing::HasSubstr;
using Variables = std::map<std::string, std::string>;

absl::StatusOr<Membership> Find(Role role, const Variables& variables,
                                const MembershipFlags& flags = {}) {
  const auto environment = [&](const char* name) {
    return variables.contains(name) ? variables.at(name).c_str() : nullptr;
  };
  return FindMembership(role, flags, environment, {.trainers = 2, .pservers = {"p:1", "p:2"}});
}

TEST(Duration, ReadsWhatPeopleWrite) {
  for (const auto& [text, milliseconds] : std::map<std::string, int>{{"20", 20'000},
                                                                     {"20s", 20'000},
                                                                     {" 20 s\r", 20'000},
                                                                     {"1.5", 1500},
                                                                     {"1.5s", 1500},
                                                                     {"500ms", 500},
                                                                     {"2m", 120'000},
                                                                     {"1h30m", 5'400'000}}) {
    const std::chrono::milliseconds duration = ParseDuration(text).value();
    EXPECT_EQ(duration.count(), milliseconds) << text;
    EXPECT_EQ(ParseDuration(DurationText(duration)).value(), duration) << text;
  }
}

TEST(Duration, RefusesTheRest) {
  for (const char* text :
       {"", "0", "0s", "-1s", "1,5s", "1 5s", "inf", "10us", "169h", "1d", "s"}) {
    EXPECT_THAT(Refusal(ParseDuration(text)), HasSubstr("write it as 20s")) << text;
  }
}

TEST(Membership, ComesFromPaddle012Variables) {
  Variables variables = {{"TRAINING_ROLE", "PSERVER"},
                         {"PADDLE_INIT_PSERVERS", "a, b,"},
                         {"POD_IP", "b"},
                         {"TRAINERS", "5"},
                         {"PADDLE_INIT_TRAINER_ID", "4"}};
  EXPECT_EQ(Find(Role::kPserver, variables).value(), (Membership{{"a:6174", "b:6174"}, 5, 1}));
  variables["TRAINING_ROLE"] = "TRAINER";
  variables["PADDLE_INIT_PORT"] = "70";
  EXPECT_EQ(Find(Role::kTrainer, variables).value(), (Membership{{"a:70", "b:70"}, 5, 4}));
}

TEST(Membership, ComesFromPaddle1Variables) {
  Variables variables = {{"PADDLE_TRAINING_ROLE", "PSERVER"},
                         {"PADDLE_PSERVER_IPS", "a,b"},
                         {"PADDLE_PSERVER_PORT", "70"},
                         {"PADDLE_CURRENT_IP", "b"},
                         {"PADDLE_TRAINERS", "3"},
                         {"PADDLE_TRAINER_ID", "2"}};
  EXPECT_EQ(Find(Role::kPserver, variables).value(), (Membership{{"a:70", "b:70"}, 3, 1}));
  variables["PADDLE_TRAINING_ROLE"] = "worker";
  EXPECT_EQ(Find(Role::kTrainer, variables).value(), (Membership{{"a:70", "b:70"}, 3, 2}));
}

TEST(Membership, MatchesAWholeHostAndPortInFleetsList) {
  const auto index = [](const char* host, const char* port) {
    return Find(Role::kPserver, {{"PADDLE_PSERVERS_IP_PORT_LIST",
                                  "10.0.0.12:7,10.0.0.1:70,10.0.0.1:7,localhost:8,[::1]:8"},
                                 {"POD_IP", host},
                                 {"PADDLE_PORT", port}})
        .value()
        .index;
  };
  EXPECT_EQ(index("10.0.0.1", "7"), 2);
  EXPECT_EQ(index("10.0.0.1\r", "070"), 1);
  EXPECT_EQ(index("10.0.0.12", ""), 0);
  EXPECT_EQ(index("127.0.0.1", "8"), 3);
  EXPECT_EQ(index("::1", "8"), 4);
}

TEST(Membership, FlagsWinAndThePlanFillsIn) {
  const Variables wrong = {{"TRAINING_ROLE", "PSERVER"},
                           {"PADDLE_PSERVERS_IP_PORT_LIST", "?"},
                           {"PADDLE_TRAINERS_NUM", "?"},
                           {"PADDLE_TRAINER_ID", "?"}};
  EXPECT_EQ(Find(Role::kTrainer, wrong, {"a:1", 4, 3}).value(), (Membership{{"a:1"}, 4, 3}));
  EXPECT_EQ(Find(Role::kTrainer, {}, {.index = 1}).value(), (Membership{{"p:1", "p:2"}, 2, 1}));
  EXPECT_EQ(Find(Role::kTrainer, {}, {.trainers = 1}).value().index, 0);
  EXPECT_EQ(Find(Role::kPserver, {}, {.pservers = "a:1"}).value().index, 0);
}

TEST(Membership, NamesWhatIsMissingMalformedOrContradictory) {
  struct Case {
    Role role;
    Variables variables;
    const char* message;
  };
  const std::vector<Case> cases = {
      {Role::kTrainer, {}, "which of the 2 trainers is this? Give --rank"},
      {Role::kPserver, {{"POD_IP", "p"}}, "which of pservers 0-1 is this? Give --index"},
      {Role::kPserver,
       {{"POD_IP", "q"}, {"PADDLE_PORT", "1"}},
       "none of the pservers p:1,p:2 has POD_IP='q' and PADDLE_PORT='1'"},
      {Role::kPserver, {{"TRAINING_ROLE", "TRAINER"}}, "run `blockmap trainer` instead"},
      {Role::kTrainer, {{"PADDLE_TRAINING_ROLE", "PSERVER"}}, "run `blockmap pserver` instead"},
      {Role::kTrainer, {{"TRAINING_ROLE", "HETER_TRAINER"}}, "write PSERVER or TRAINER"},
      {Role::kTrainer, {{"PADDLE_TRAINER_ID", "2"}}, "ID='2' is not a whole number from 0 to 1"},
      {Role::kTrainer, {{"PADDLE_TRAINERS_NUM", "two"}}, "NUM='two' is not a whole number"},
      {Role::kPserver, {{"PADDLE_PORT", "65536"}}, "PADDLE_PORT='65536' is not"},
      {Role::kPserver, {{"PADDLE_PSERVERS_IP_PORT_LIST", "2"}}, "LIST='2' has no port"},
      {Role::kPserver, {{"PADDLE_PSERVER_IPS", "a:1"}}, "IPS, which lists hosts without ports"},
      {Role::kTrainer,
       {{"TRAINERS", "2"}, {"PADDLE_TRAINERS_NUM", "3"}},
       "PADDLE_TRAINERS_NUM='3' contradicts TRAINERS='2'"},
      {Role::kTrainer,
       {{"PADDLE_PSERVERS_IP_PORT_LIST", "a:1"}, {"PADDLE_PSERVER_IPS", "b"}},
       "LIST='a:1' contradicts PADDLE_PSERVER_IPS='b'"},
  };
  for (const Case& each : cases) {
    EXPECT_THAT(Refusal(Find(each.role, each.variables)), HasSubstr(each.message));
  }
  EXPECT_THAT(Refusal(Find(Role::kPserver, {}, {.index = int64_t{1} << 32})),
              HasSubstr("--index='4294967296' is not a whole number from 0 to 1"));
}

}  // namespace
}  // namespace blockmap::launcher
