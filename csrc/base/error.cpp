#include "base/error.h"

#include <cerrno>
#include <system_error>

namespace mesh {

Error Error::followed_by(const std::string& text) const {
  Error longer = *this;
  static_cast<std::runtime_error&>(longer) = std::runtime_error(what() + text);
  return longer;
}

std::string concat_parts(std::initializer_list<TextPart> parts) {
  std::ostringstream text;
  for (const TextPart& part : parts) part.print(text, part.value);
  return text.str();
}

void fail_system(const std::string& doing) {
  const int code = errno;
  const char* hint = "";
  if (code == EMFILE || code == ENFILE || code == ETOOMANYREFS)
    hint = "; raise the limit on open files (ulimit -n)";
  if (code == ENOMEM) hint = "; check free memory, ulimit -v and vm.max_map_count";
  if (code == EFBIG) hint = "; raise the limit on file size (ulimit -f)";
  fail(Failure::other, "could not ", doing, ": ", std::generic_category().message(code), hint);
}

std::string name_ranks(std::span<const int> ranks) {
  constexpr size_t kMostNamed = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i == kMostNamed) return concat(text, " and ", ranks.size() - i, " more");
    text += concat(i ? ", " : "", ranks[i]);
  }
  return text;
}

}  // namespace mesh
