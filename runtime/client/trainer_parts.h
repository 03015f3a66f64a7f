// The parts of a trainer's state machine that its calls go to. They last from epoch to epoch.
#pragma once

#include "runtime/client/broadcasts.h"
#include "runtime/client/checkpoints.h"
#include "runtime/client/gradients.h"
#include "runtime/client/lookups.h"
#include "runtime/client/parameters.h"
#include "runtime/client/previews.h"
#include "runtime/client/resume_points.h"
#include "runtime/client/store_exchange.h"

namespace blockmap::client {

struct TrainerParts {
  // The references must outlive it.
  TrainerParts(const BlockMap& map, int rank, const JobFacts& facts, const connection::Node& node,
               Buffers& buffers)
      : links(map),
        requests(node, links.size()),
        steps(map, facts, links, requests),
        gradients(map, buffers, links, steps),
        parameters(buffers, links, steps),
        lookups(map, buffers, links, requests, steps),
        previews(map, facts, buffers, links, requests, steps),
        reductions(map, links, requests, steps),
        broadcasts(map, rank, links, steps, reductions),
        checkpoints(map, rank, facts, links, requests, steps),
        points(links),
        store(links, requests) {}

  // In a job that can get over a loss, each epoch needs every trainer, so none leaves before all
  // do.
  void AskToLeave() {
    const wire::Message message;
    message->mutable_leave();
    links.Send(links.coordinator(), *message,
               requests.Add({links.coordinator(), Requests::Answer::kRelease}));
  }

  PserverLinks links;
  Requests requests;
  Steps steps;
  Gradients gradients;
  Parameters parameters;
  Lookups lookups;
  Previews previews;
  Reductions reductions;
  Broadcasts broadcasts;
  Checkpoints checkpoints;
  ResumePoints points;
  StoreExchange store;
};

}  // namespace blockmap::client
