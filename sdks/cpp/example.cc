// Runs a toy simulator's lanes on a served policy that reads 4 numbers and gives 2.
//
//   example [HOST:PORT [ALIAS]]
//
// It prints each row's episode, step and action. docs/protocol.md has the rules that it follows.

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "motorpool/protos/policy.grpc.pb.h"

namespace {

namespace pb = motorpool::v1;
using std::chrono::milliseconds;
using std::chrono::system_clock;

using Uuid = std::array<uint8_t, 16>;
using Observation = std::array<float, 4>;
using Action = std::array<float, 2>;

constexpr int kNumLanes = 3, kNumTicks = 12, kEpisodeSteps = 5;
constexpr int kTimeoutMs = 10'000, kMaxAttempts = 20;

// RFC 9562: 48 bits of Unix milliseconds, big-endian, then random bits with a version and variant.
Uuid NewUuid7() {
  thread_local std::random_device random;
  Uuid id;
  std::ranges::generate(id, [] { return static_cast<uint8_t>(random()); });
  const int64_t now_ms = system_clock::now().time_since_epoch() / milliseconds(1);
  for (int i = 0; i < 6; ++i) id[i] = static_cast<uint8_t>(now_ms >> (40 - 8 * i));
  id[6] = 0x70 | (id[6] & 0x0f);
  id[8] = 0x80 | (id[8] & 0x3f);
  return id;
}

// Stands in for a simulator. The second episode's sensor fails, which the server will notice.
struct Episode {
  static inline int count = 0;
  int number = ++count;
  Uuid id = NewUuid7();
  int64_t step = 0;
  Observation observation;

  Episode() {
    for (int i = 0; i < std::ssize(observation); ++i) observation[i] = (number - i) / 4.0f;
  }

  void Advance(const Action& action) {
    for (size_t i = 0; i < observation.size(); ++i) {
      observation[i] = observation[i] / 2 + action[i % action.size()];
    }
    if (++step == 3 && number == 2) observation[0] = NAN;
  }
};

template <typename T>
void Append(std::string* column, const T& value) {
  static_assert(std::endian::native == std::endian::little, "the wire is little-endian");
  column->append(reinterpret_cast<const char*>(&value), sizeof value);
}

void DeclareFloats(pb::TensorSpecs* specs, int64_t size) {
  pb::TensorSpec* spec = specs->add_tensors();
  spec->set_dtype(pb::DATA_TYPE_FLOAT32);
  spec->add_shape(size);
}

std::string Describe(const pb::Error& error) {
  return pb::ErrorKind_Name(error.kind()) + ": " + error.message();
}

// One call's token and deadline.
struct Call : grpc::ClientContext {
  explicit Call(bool unary = true) {
    const char* token = std::getenv("MOTORPOOL_TOKEN");
    if (token && *token) AddMetadata("authorization", std::string("Bearer ") + token);
    if (unary) set_deadline(system_clock::now() + milliseconds(kTimeoutMs));
  }

  // Throws unless the call succeeded: with the server's own error, where it sent one.
  void Check(const grpc::Status& status) const {
    if (status.ok()) return;
    const auto& trailers = GetServerTrailingMetadata();
    const auto found = trailers.find("motorpool-error-bin");
    pb::Error error;
    const bool typed = found != trailers.end() &&
                       error.ParseFromArray(found->second.data(), found->second.size());
    throw std::runtime_error(typed ? Describe(error) : status.error_message());
  }
};

// A route and its stream, which end with this object.
class Route {
 public:
  Route(const std::string& address, const std::string& model)
      : stub_(grpc::CreateChannel(address, grpc::InsecureChannelCredentials())) {
    // With the env's spaces declared, a policy that doesn't fit is refused here.
    pb::ResolveRequest request;
    request.set_model(model);
    request.set_horizon(1);
    DeclareFloats(request.mutable_observations(), std::tuple_size_v<Observation>);
    DeclareFloats(request.mutable_actions(), std::tuple_size_v<Action>);
    Call call;
    call.Check(stub_.Resolve(&call, request, &route_));
    stream_ = stub_.PredictStream(&stream_call_);
  }

  ~Route() {
    if (stream_) {
      stream_->WritesDone();
      stream_->Finish();
    }
    pb::ReleaseRequest request;
    request.set_route_id(route_.route_id());
    pb::ReleaseResponse response;
    Call call;
    stub_.Release(&call, request, &response);  // If this fails, the route will expire.
  }

  const pb::ModelSpec& spec() const { return route_.spec(); }

  pb::PredictResponse Predict(const std::vector<Episode>& lanes) {
    pb::PredictStreamRequest message;
    message.set_timeout_ms(kTimeoutMs);
    pb::PredictRequest* request = message.add_requests();
    request->set_route_id(route_.route_id());
    pb::Tensor* tensor = request->add_observations();
    tensor->set_dtype(pb::DATA_TYPE_FLOAT32);
    tensor->add_shape(lanes.size());
    tensor->add_shape(std::tuple_size_v<Observation>);
    for (const Episode& episode : lanes) {
      Append(request->mutable_episode_ids(), episode.id);
      Append(request->mutable_steps(), episode.step);
      Append(tensor->mutable_data(), episode.observation);
    }

    for (int attempt = 1;; ++attempt) {
      pb::PredictStreamResponse reply;
      if (!stream_->Write(message) || !stream_->Read(&reply)) {
        stream_call_.Check(std::exchange(stream_, nullptr)->Finish());
        throw std::runtime_error("the server closed the stream");
      }
      pb::PredictResult* result = reply.mutable_results(0);
      if (result->has_prediction()) return std::move(*result->mutable_prediction());
      if (result->error().kind() != pb::ERROR_KIND_OVERLOADED || attempt == kMaxAttempts) {
        throw std::runtime_error(Describe(result->error()));
      }
      std::this_thread::sleep_for(milliseconds(result->error().retry_after_ms()));
    }
  }

  void Reset(const std::vector<Uuid>& ended) {
    pb::ResetRequest request;
    request.set_route_id(route_.route_id());
    for (const Uuid& id : ended) Append(request.mutable_episode_ids(), id);
    pb::ResetResponse response;
    Call call;
    call.Check(stub_.Reset(&call, request, &response));
  }

 private:
  using Stream = grpc::ClientReaderWriter<pb::PredictStreamRequest, pb::PredictStreamResponse>;

  pb::PolicyService::Stub stub_;
  pb::ResolveResponse route_;
  Call stream_call_{/*unary=*/false};
  std::unique_ptr<Stream> stream_;
};

// Frame 0 of a row's chunk. It is copied, since a message's bytes may not be aligned.
Action FirstFrame(const pb::Tensor& actions, size_t row) {
  Action action;
  const size_t start = row * actions.shape(1) * sizeof action;
  std::memcpy(action.data(), actions.data().data() + start, sizeof action);
  return action;
}

void Print(const Episode& episode, const Action& action) {
  for (uint8_t byte : episode.id) std::printf("%02x", byte);
  std::printf(" %d", static_cast<int>(episode.step));
  for (float value : action) std::printf(" %.9g", value);
  std::printf("\n");
}

void Run(Route& route) {
  const pb::ModelSpec& spec = route.spec();
  if (spec.actions().tensors(0).dtype() != pb::DATA_TYPE_FLOAT32 || spec.has_ensemble()) {
    throw std::runtime_error("this example plays float32 actions, with no ensembling");
  }
  std::vector<Episode> lanes(kNumLanes);
  for (int tick = 0; tick < kNumTicks; ++tick) {
    const pb::PredictResponse prediction = route.Predict(lanes);

    // A row with a fault has no action. Its episode is given up, and the others go on.
    std::vector<Uuid> ended;
    for (uint32_t row = 0; row < lanes.size(); ++row) {
      Episode& episode = lanes[row];
      const auto fault = std::ranges::find(prediction.faults(), row, &pb::RowFault::row);
      const bool failed = fault != prediction.faults().end();
      if (failed) {
        std::fprintf(stderr, "%s\n", Describe(fault->error()).c_str());
      } else {
        const Action action = FirstFrame(prediction.actions(0), row);
        Print(episode, action);
        episode.Advance(action);
      }
      if (failed || episode.step == kEpisodeSteps) {
        ended.push_back(episode.id);
        episode = Episode();
      }
    }
    if (!ended.empty()) route.Reset(ended);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    Route route(argc > 1 ? argv[1] : "127.0.0.1:7733", argc > 2 ? argv[2] : "");
    Run(route);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
