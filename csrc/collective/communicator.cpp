#include "collective/communicator.h"

namespace mesh {

Communicator::Communicator(std::shared_ptr<Engine> engine, Group group, Duration timeout)
    : engine_(std::move(engine)),
      messenger_(engine_->messenger()),
      driver_(std::shared_ptr<RequestDriver>(engine_, &messenger_)),
      group_(std::make_shared<const Group>(std::move(group))),
      members_(engine_->world_size(), -1),
      timeout_(timeout),
      calls_(std::make_shared<CallQueue>(engine_, group_)) {
  for (int member = 0; member < group_->size(); ++member)
    members_.at(group_->ranks[member]) = member;
}

void Communicator::finish_pending(Caller& caller) {
  if (calls_->await_jobs(caller)) calls_->runner().gpu_group().finish(caller);
}

uint64_t Communicator::count_abandonments(Caller& caller, const Signature& call,
                                          bool after_other_scopes) {
  admit();
  // If one of those collectives is cancelled, the count changes.
  if (after_other_scopes && caller.scope_id() != 0) calls_->await_other_scopes(caller, call);
  if (!engine_->progress().has_cancellations()) return 0;
  GroupControl& control = calls_->runner().control();
  control.await_generation(caller, call);
  if (const auto error = control.cancellation(caller.scope_id(), call)) throw *error;
  return Progress::QuietLock(engine_->progress())->cancellation.count_abandonments(group_->context);
}

}  // namespace mesh
