// A pserver as other gRPC clients see it.
#include <gmock/gmock.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include "tests/support/models.h"
#include "tests/support/served_plan.h"

namespace blockmap::test {
namespace {

struct Reply {
  grpc::StatusCode code;
  std::string bytes;
};

Reply Ask(const std::string& endpoint, const std::string& method, const std::string& request) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStub stub(
      grpc::CreateCustomChannel(endpoint, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(60));
  const grpc::Slice slice(request);
  const grpc::ByteBuffer sent(&slice, 1);
  grpc::ByteBuffer received;
  std::promise<grpc::StatusCode> code;
  stub.UnaryCall(&context, method, {}, &sent, &received,
                 [&](const grpc::Status& status) { code.set_value(status.error_code()); });
  Reply reply = {code.get_future().get()};
  if (grpc::Slice whole; received.Valid() && received.DumpToSingleSlice(&whole).ok()) {
    reply.bytes.assign(whole.begin(), whole.end());
  }
  return reply;
}

TEST(Grpc, APserverIsHealthyAndOutlivesForeignAndOversizedCalls) {
  ServedPlan plan(ModelPrograms({{{"w", {4}}}}), {}, Transport::kTcp);
  const std::unique_ptr<Client> client = plan.Connect();
  const std::string& endpoint = plan.job().pservers[0];
  EXPECT_EQ(Ask(endpoint, "/some.Other/Method", "").code, grpc::UNIMPLEMENTED);
  EXPECT_EQ(Ask(endpoint, "/blockmap.Pserver/Records", std::string(9 << 20, 'x')).code,
            grpc::RESOURCE_EXHAUSTED);
  const Reply health = Ask(endpoint, "/grpc.health.v1.Health/Check", "");
  EXPECT_EQ(health.code, grpc::OK);
  EXPECT_EQ(health.bytes, "\x08\x01") << "status: SERVING";
  EXPECT_EQ(client->Close(), absl::OkStatus());
  EXPECT_EQ(plan.Outcome(), absl::OkStatus());
}

}  // namespace
}  // namespace blockmap::test
