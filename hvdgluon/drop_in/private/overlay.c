// Private writes, as a library that is preloaded into a script and all its subprocesses.
//
// It works like an overlay mount, which many containers forbid. The folder HVDGLUON_PRIVATE is the
// upper layer: /a/b is at $HVDGLUON_PRIVATE/a/b once it has been written. The real file system is
// the lower layer, and is only read. A deleted entry leaves a whiteout above it, which is an empty
// file with only the sticky bit. A folder with that bit is opaque: it hides the real one.
//
// The code makes system calls itself, so that it never reaches its own hooks.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define WHITEOUT (S_IFREG | S_ISVTX)
#define MOST_LINKS 40
#define FAIL(code) (errno = (code), -1)

enum Use { FOLLOW = 1, WRITE = 2, CREATE = 4, EXCLUSIVE = 8, TRUNCATE = 16 };

// They are read once, because a script may clear its environment.
static const char *const VARIABLES[] = {"HVDGLUON_PRIVATE", "HVDGLUON_SHARED_CACHE",
                                        "HVDGLUON_SCRATCH", "LD_PRELOAD"};
#define VARIABLE_COUNT 4
static char settings[VARIABLE_COUNT][PATH_MAX + 32];
static const char *root, *shared[] = {"", "", "/proc", "/sys"};
static size_t root_length;

static bool is_on(void) {
  if (!root) {
    const char *values[VARIABLE_COUNT];
    for (int i = 0; i < VARIABLE_COUNT; i++) {
      snprintf(settings[i], sizeof settings[i], "%s=%s", VARIABLES[i], getenv(VARIABLES[i]) ?: "");
      values[i] = settings[i] + strlen(VARIABLES[i]) + 1;
    }
    shared[0] = values[1], shared[1] = values[2];
    root_length = strlen(values[0]), root = values[0];
  }
  return root_length;
}

__attribute__((constructor)) static void start(void) { is_on(); }

static int status_of(const char *path, struct stat *status) {
  return syscall(SYS_newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}

static int open_file(const char *path, int flags, mode_t mode) {
  return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode);
}

// Turns a path in the upper layer into the one that the script knows.
static bool strip_root(char *path) {
  if (strncmp(path, root, root_length) || (path[root_length] && path[root_length] != '/'))
    return false;
  memmove(path, path + root_length, strlen(path + root_length) + 1);
  if (!*path) strcpy(path, "/");
  return true;
}

// Finding an entry

typedef struct {
  char upper[2 * PATH_MAX];
  char *path;  // as the script knows it, without links: the end of `upper`
  bool is_shared, is_touched, exists, is_above, is_below, is_parent_below;
  mode_t mode;
} Entry;

static bool shows_lower(const Entry *entry) {
  return entry->is_below && !(entry->is_above && entry->mode & S_ISVTX);
}

// Where its content is. A folder in both layers is the real one, with a merged listing.
static char *location(Entry *entry) {
  const bool is_merged = entry->exists && S_ISDIR(entry->mode) && shows_lower(entry);
  if (entry->is_shared || is_merged || (entry->exists && !entry->is_above))
    return *entry->path ? entry->path : "/";
  return entry->upper;
}

static int absolute(int folder, const char *path, char *result) {
  long length = 0;
  if (*path != '/' && folder == AT_FDCWD) {
    length = syscall(SYS_getcwd, result, PATH_MAX) - 1;
  } else if (*path != '/') {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
    length = syscall(SYS_readlinkat, AT_FDCWD, link, result, PATH_MAX);
  }
  if (length < 0) return -1;
  if (length + strlen(path) + 2 > PATH_MAX) return FAIL(ENAMETOOLONG);
  sprintf(result + length, *path == '/' ? "%s" : "/%s", path);
  return 0;
}

static void step_into(Entry *entry) {
  struct stat above, below;
  entry->is_parent_below = shows_lower(entry);
  entry->is_below = entry->is_parent_below && !status_of(entry->path, &below);
  entry->is_above = entry->is_above && !status_of(entry->upper, &above);
  entry->mode = entry->is_above ? above.st_mode : entry->is_below ? below.st_mode : 0;
  entry->exists = entry->mode && entry->mode != WHITEOUT;
  entry->is_touched |= entry->is_above && (!S_ISDIR(entry->mode) || !shows_lower(entry));
}

// Only the last part of the path may be missing.
static int find(int folder, const char *path, bool follow, Entry *entry) {
  char wanted[PATH_MAX], next[PATH_MAX];
  if (absolute(folder, path, wanted)) return -1;
  entry->is_touched = entry->is_shared = false;
  for (int links = 0; links <= MOST_LINKS;) {
    entry->is_touched |= strip_root(wanted);
    char *end = entry->path = stpcpy(entry->upper, root), *rest = wanted;
    entry->exists = entry->is_above = entry->is_below = entry->is_parent_below = true;
    entry->mode = S_IFDIR, *next = 0;
    while (!*next && *(rest += strspn(rest, "/"))) {
      if (!entry->exists) return FAIL(ENOENT);
      if (!S_ISDIR(entry->mode)) return FAIL(ENOTDIR);
      const char *name = rest;
      const int length = strcspn(name, "/");
      rest += length;
      if (length == 1 && *name == '.') continue;
      if (length == 2 && !strncmp(name, "..", 2)) {
        *(strrchr(entry->path, '/') ?: end) = 0;
        snprintf(next, PATH_MAX, "%s/%s", entry->path, rest);
        break;
      }
      char *slash = end;
      end += sprintf(end, "/%.*s", length, name);
      for (size_t i = 0; i < sizeof shared / sizeof *shared; i++)
        if ((entry->is_shared = !strcmp(entry->path, shared[i]))) return strcpy(end, rest), 0;
      step_into(entry);
      if (S_ISLNK(entry->mode) && (follow || *rest)) {
        char target[PATH_MAX] = "";
        if (syscall(SYS_readlinkat, AT_FDCWD, location(entry), target, PATH_MAX - 1) < 0) return -1;
        *slash = 0, links++;
        const char *start = *target == '/' ? "" : entry->path;
        if (snprintf(next, PATH_MAX, "%s/%s%s", start, target + (*target == '/'), rest) >= PATH_MAX)
          return FAIL(ENAMETOOLONG);
      }
    }
    if (!*next) return 0;
    strcpy(wanted, next);
  }
  return FAIL(ELOOP);
}

// Merged listings

typedef struct Listing {
  DIR *stream;
  char *records;
  size_t size, position;
  struct Listing *next;
} Listing;

static void list_layer(const char *path, int upper, bool is_upper, Listing *listing) {
  char buffer[8192] __attribute__((aligned(8)));
  const int folder = open_file(path, O_RDONLY | O_DIRECTORY, 0);
  for (long size; (size = syscall(SYS_getdents64, folder, buffer, sizeof buffer)) > 0;) {
    listing->records = realloc(listing->records, listing->size + size + sizeof(struct dirent64));
    for (long at = 0; at < size;) {
      const struct dirent64 *record = (void *)(buffer + at);
      struct stat above;
      const bool is_above =
          !syscall(SYS_newfstatat, upper, record->d_name, &above, AT_SYMLINK_NOFOLLOW);
      if (is_upper ? is_above && above.st_mode != WHITEOUT : !is_above) {
        memcpy(listing->records + listing->size, record, record->d_reclen);
        listing->size += record->d_reclen;
      }
      at += record->d_reclen;
    }
  }
  close(folder);
}

static Listing list(const Entry *entry) {
  Listing listing = {0};
  const int upper = entry->is_above ? open_file(entry->upper, O_PATH, 0) : -1;
  if (shows_lower(entry)) list_layer(*entry->path ? entry->path : "/", upper, false, &listing);
  if (entry->is_above) list_layer(entry->upper, upper, true, &listing), close(upper);
  return listing;
}

static struct dirent64 *next_record(Listing *listing) {
  if (listing->position >= listing->size) return NULL;
  struct dirent64 *record = (void *)(listing->records + listing->position);
  listing->position += record->d_reclen;
  return record;
}

static const char *next_name(Listing *listing) {
  for (struct dirent64 *record; (record = next_record(listing));)
    if (strcmp(record->d_name, ".") && strcmp(record->d_name, "..")) return record->d_name;
  return NULL;
}

// Changing the upper layer

static void make_parents(Entry *entry) {
  for (char *slash = entry->path; (slash = strchr(slash + 1, '/'));) {
    *slash = 0;
    syscall(SYS_mkdirat, AT_FDCWD, entry->upper, 0700);
    *slash = '/';
  }
}

// The script must fail where it would have failed.
static int prepare_parent(Entry *entry) {
  char *slash = strrchr(entry->path, '/');
  if (!slash) return FAIL(EBUSY);
  *slash = 0;
  const char *parent = *entry->path ? entry->path : "/";
  const bool is_refused = entry->is_parent_below && syscall(SYS_faccessat, AT_FDCWD, parent, W_OK);
  *slash = '/';
  if (!is_refused) make_parents(entry);
  return -is_refused;
}

static int make_room(Entry *entry) {
  if (prepare_parent(entry)) return -1;
  if (entry->mode == WHITEOUT) syscall(SYS_unlinkat, AT_FDCWD, entry->upper, 0);
  return 0;
}

static int hide(const Entry *entry) {
  return entry->is_below ? syscall(SYS_mknodat, AT_FDCWD, entry->upper, WHITEOUT, 0) : 0;
}

static int make_opaque(const char *upper) {
  struct stat status;
  return status_of(upper, &status) ?: syscall(SYS_fchmodat, AT_FDCWD, upper, status.st_mode | S_ISVTX);
}

// Under another name first, because several ranks may share the upper layer.
static int copy_file(const Entry *entry, bool with_content) {
  char partial[PATH_MAX + 64];
  struct stat real;
  snprintf(partial, sizeof partial, "%s.%ld", root, syscall(SYS_gettid));
  const int from = open_file(entry->path, O_RDONLY, 0);
  const int to = open_file(partial, O_WRONLY | O_CREAT | O_TRUNC, 0600);
  long copied = to < 0 || status_of(entry->path, &real) ? -1 : with_content;
  while (copied > 0) copied = sendfile(to, from, NULL, 1 << 30);
  if (!copied) {
    fchmod(to, real.st_mode & 0777);
    futimens(to, (struct timespec[]){real.st_atim, real.st_mtim});
    copied = syscall(SYS_linkat, AT_FDCWD, partial, AT_FDCWD, entry->upper, 0);
  }
  const int error = errno;
  close(from), close(to), syscall(SYS_unlinkat, AT_FDCWD, partial, 0);
  return copied && error != EEXIST ? FAIL(error) : 0;
}

static int copy_up(Entry *entry, bool with_content) {
  if (entry->is_above) return 0;
  make_parents(entry);
  entry->is_above = true;
  if (S_ISDIR(entry->mode)) {
    entry->mode &= ~S_ISVTX;
    return syscall(SYS_mkdirat, AT_FDCWD, entry->upper, (entry->mode & 0777) | 0700);
  }
  if (S_ISREG(entry->mode)) return copy_file(entry, with_content);
  if (!S_ISLNK(entry->mode)) return syscall(SYS_mknodat, AT_FDCWD, entry->upper, entry->mode, 0);
  char target[PATH_MAX] = "";
  syscall(SYS_readlinkat, AT_FDCWD, entry->path, target, PATH_MAX - 1);
  return syscall(SYS_symlinkat, target, AT_FDCWD, entry->upper);
}

static int copy_tree_up(Entry *entry) {
  int result = copy_up(entry, true);
  if (result || !S_ISDIR(entry->mode) || !shows_lower(entry)) return result;
  Listing listing = list(entry);
  Entry *child = malloc(sizeof *child);
  for (const char *name; !result && (name = next_name(&listing));) {
    *child = *entry, child->path = child->upper + root_length;
    strcat(strcat(child->path, "/"), name);
    step_into(child);
    result = copy_tree_up(child);
  }
  free(child), free(listing.records);
  return result;
}

// It leaves no whiteout.
static int take_away(Entry *entry, bool is_folder) {
  if (!entry->exists) return FAIL(ENOENT);
  if (is_folder != S_ISDIR(entry->mode)) return FAIL(is_folder ? ENOTDIR : EISDIR);
  if (prepare_parent(entry)) return -1;
  if (is_folder) {
    Listing listing = list(entry);
    const bool is_empty = !next_name(&listing);
    free(listing.records);
    if (!is_empty) return FAIL(ENOTEMPTY);
    Listing whiteouts = {0};
    const int upper = open_file(entry->upper, O_PATH, 0);
    list_layer(entry->upper, -1, false, &whiteouts);
    for (const char *name; (name = next_name(&whiteouts));) syscall(SYS_unlinkat, upper, name, 0);
    close(upper), free(whiteouts.records);
  }
  if (!entry->is_above) return 0;
  return syscall(SYS_unlinkat, AT_FDCWD, entry->upper, is_folder ? AT_REMOVEDIR : 0);
}

// Points `path` at what the call must use, which may be in `entry`.
static int redirect(int folder, const char **path, int use, Entry *entry) {
  if (!is_on() || !*path || !**path) return 0;
  const int error = errno;
  if (find(folder, *path, use & FOLLOW && !(use & EXCLUSIVE), entry)) return -1;
  const bool is_device = entry->exists && !S_ISREG(entry->mode) && !S_ISDIR(entry->mode) &&
                         !S_ISLNK(entry->mode) && !(use & EXCLUSIVE) && use & FOLLOW;
  if (entry->is_shared || (entry->exists && (is_device || !(use & (WRITE | EXCLUSIVE))))) {
    if (entry->is_touched) *path = location(entry);
  } else if (entry->exists) {
    if (use & EXCLUSIVE) return FAIL(EEXIST);
    if (copy_up(entry, !(use & TRUNCATE))) return -1;
    *path = entry->upper;
  } else {
    if (!(use & CREATE)) return FAIL(ENOENT);
    if (make_room(entry)) return -1;
    *path = entry->upper;
  }
  errno = error;
  return 0;
}

static int use_of_flags(int flags) {
  if ((flags & O_TMPFILE) == O_TMPFILE || flags & O_PATH) return flags & O_NOFOLLOW ? 0 : FOLLOW;
  return (flags & O_NOFOLLOW ? 0 : FOLLOW) | (flags & (O_ACCMODE | O_TRUNC) ? WRITE : 0) |
         (flags & O_TRUNC ? TRUNCATE : 0) |
         (flags & O_CREAT ? CREATE | (flags & O_EXCL ? EXCLUSIVE : 0) : 0);
}

static int use_of_mode(const char *mode) {
  const int flags = *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT | O_WRONLY : 0;
  return use_of_flags(flags | (strchr(mode, '+') ? O_RDWR : 0) | (strchr(mode, 'x') ? O_EXCL : 0));
}

#include "overlay_hooks.h"
