#include "collective/collective.h"

#include <algorithm>
#include <vector>

#include "base/error.h"

namespace mesh {
namespace {

uint64_t mix(uint64_t value) {
  value = (value ^ (value >> 32)) * 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 29)) * 0xbf58476d1ce4e5b9;
  return value ^ (value >> 32);
}

uint64_t hash_block(uint64_t from, uint64_t to, Block block) {
  return mix(mix((from << 32 | to) + 1) + block.size());
}

size_t largest(std::span<const Block> blocks) {
  size_t bytes = 0;
  for (const Block block : blocks) bytes = std::max(bytes, block.size());
  return bytes;
}

[[noreturn, gnu::cold]] void fail_mismatch(std::span<const Signature> signatures,
                                           const Group& group) {
  constexpr size_t kMostListed = 8;
  std::vector<std::pair<Signature, std::vector<int>>> camps;
  for (int member = 0; member < group.size(); ++member) {
    auto camp = std::ranges::find_if(
        camps, [&](auto& c) { return same_call(c.first, signatures[member]); });
    if (camp == camps.end()) {
      if (camps.size() == kMostListed) continue;
      camp = camps.insert(camp, {signatures[member], {}});
    }
    camp->second.push_back(group.ranks[member]);
  }
  if (camps.size() == 1) {
    fail(Failure::mismatch, "the sizes given to all_to_all by ", name_ranks(group.ranks),
         " do not fit together: what rank i sends to rank j must have as many elements as rank j "
         "expects from rank i. No data was changed");
  }
  std::string text = "the members of a group made different calls:";
  for (const auto& [signature, ranks] : camps) {
    text += concat("\n  ", name_ranks(ranks), ": ", describe(signature, group));
  }
  const auto any_in = [&](Purpose purpose) {
    return std::ranges::any_of(camps, [&](auto& camp) { return camp.first.purpose == purpose; });
  };
  if (any_in(Purpose::join)) {
    fail(Failure::mismatch, text,
         "\nA rank that has reached the end of its mesh.join block can answer only the gradient "
         "syncs of the joined models. Move other collectives out of the block");
  }
  if (any_in(Purpose::gradient_sync)) {
    fail(Failure::mismatch, text,
         "\nEach backward() must reach the same distributed models on every rank. If ranks run "
         "different numbers of steps, put the loop inside `with mesh.join(model, optimizer):`");
  }
  fail(Failure::mismatch, text,
       "\nAll must call the same collective with the same dtype, count, root, reduction and kind "
       "of device. No data "
       "was changed");
}

}  // namespace

Collective make_collective(Signature signature, std::span<const Block> inputs,
                           std::span<const Block> outputs, int me) {
  const size_t bytes = std::max(largest(inputs), largest(outputs));
  signature.count = bytes / size_of(signature.dtype);
  if (signature.kind == Kind::all_to_all) {
    for (size_t member = 0; member < inputs.size(); ++member) {
      signature.digest +=
          hash_block(me, member, inputs[member]) - hash_block(member, me, outputs[member]);
    }
  } else {
    const auto blocks = inputs.size() > outputs.size() ? inputs : outputs;
    for (size_t member = 0; member < blocks.size(); ++member) {
      if (blocks[member].size() != bytes) signature.digest += hash_block(member, 0, blocks[member]);
    }
  }
  const bool reduces = signature.reduction != Reduction::none;
  return {signature, inputs, outputs,
          reduces ? require_kernel(signature.dtype, signature.reduction) : nullptr};
}

Signature signature_of_batch(std::span<const Collective> calls) {
  Signature batch = calls.front().signature;
  for (const Collective& call : calls.subspan(1)) {
    const Signature& next = call.signature;
    for (const uint64_t field :
         {uint64_t(next.kind), uint64_t(next.dtype), uint64_t(next.reduction), uint64_t(next.root),
          next.count, next.digest})
      batch.digest = mix(batch.digest + 1) + field;
  }
  return batch;
}

bool clobbers_inputs(const Collective& call, int me) {
  const auto &inputs = call.inputs, &outputs = call.outputs;
  // This member's own block may stay where it is: nobody else needs it from there, or changes it.
  const auto clobbers = [&](size_t in, size_t out) {
    const bool own =
        (inputs.size() == 1 || in == size_t(me)) && (outputs.size() == 1 || out == size_t(me));
    return overlap(inputs[in], outputs[out]) && !(own && inputs[in].data() == outputs[out].data());
  };
  constexpr size_t kFewPairs = 256;
  if (inputs.size() * outputs.size() <= kFewPairs || inputs.size() == 1 || outputs.size() == 1) {
    for (size_t in = 0; in < inputs.size(); ++in) {
      for (size_t out = 0; out < outputs.size(); ++out) {
        if (clobbers(in, out)) return true;
      }
    }
    return false;
  }
  // Outputs do not overlap each other, so sorted by start they are sorted by end too.
  std::vector<Block> sorted;
  std::ranges::copy_if(outputs, std::back_inserter(sorted),
                       [](Block block) { return !block.empty(); });
  const auto end_of = [](Block block) { return block.data() + block.size(); };
  std::ranges::sort(sorted, {}, end_of);
  return std::ranges::any_of(inputs, [&](Block input) {
    const auto next = std::ranges::upper_bound(sorted, input.data(), {}, end_of);
    return next != sorted.end() && overlap(input, *next);
  });
}

std::string describe(const Signature& signature, const Group& group) {
  const Purpose purpose = signature.purpose;
  std::vector<std::string> arguments;
  if (purpose == Purpose::broadcast_object_list) {
    arguments.push_back(concat(signature.digest, " object(s)"));
  } else if (purpose == Purpose::gradient_sync && signature.reduction == Reduction::bor) {
    arguments.push_back(concat("distributed model ", signature.digest));
  } else if (purpose == Purpose::none && signature.kind == Kind::all_to_all) {
    arguments.push_back(name_of(signature.dtype));
  } else if (purpose == Purpose::sparse_all_reduce ||
             (purpose == Purpose::none && signature.kind != Kind::barrier)) {
    arguments.push_back(describe(signature.dtype, signature.count));
    if (signature.digest != 0)
      arguments.push_back(concat("with sizes that hash to ", signature.digest % 10000));
    if (signature.reduction != Reduction::none)
      arguments.push_back(concat("op=", name_of(signature.reduction)));
  }
  if (signature.root >= 0 && signature.root < group.size()) {
    const bool collects = signature.kind == Kind::reduce || signature.kind == Kind::gather ||
                          purpose == Purpose::gather_object;
    arguments.push_back(concat(collects ? "dst=" : "src=", group.ranks[signature.root]));
  }
  if (signature.on_gpu) arguments.push_back("on a GPU");
  std::string text =
      concat(purpose == Purpose::none ? name_of(signature.kind) : name_of(purpose), "(");
  for (size_t i = 0; i < arguments.size(); ++i) text += (i ? ", " : "") + arguments[i];
  return text + ")";
}

void fail_garbled_step() {
  fail(Failure::other,
       "a collective got data from another member that does not fit the call. Check that all ranks "
       "run the same version of mesh");
}

void require_agreement(std::span<const Signature> signatures, const Group& group) {
  uint64_t digests = 0;
  for (const Signature& signature : signatures) {
    if (!same_call(signature, signatures[0])) fail_mismatch(signatures, group);
    digests += signature.digest;
  }
  if (signatures[0].kind == Kind::all_to_all && digests != 0) fail_mismatch(signatures, group);
}

}  // namespace mesh
