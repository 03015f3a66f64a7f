// How a process learns that the script which started it has ended, in whatever way.
//
// The script holds a record lock on a pipe, and passes the reading end as standard input. The
// kernel releases that lock when the script exits or is replaced by exec. A forked child does not
// inherit it, as it would an open descriptor, and it does not end with the thread that took it, as
// PR_SET_PDEATHSIG does.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

namespace blockmap {

// Returns at once if the script has ended already.
inline void AwaitEndOfScript() {
  struct flock whole = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
  TEMP_FAILURE_RETRY(fcntl(STDIN_FILENO, F_SETLKW, &whole));
}

}  // namespace blockmap
