// The functions of the C library that overlay.c stands in for.
//
// All their arguments are integers or pointers, which travel in the same registers. So each hook
// takes six words, and passes them on.

#define WORDS long a, long b, long c, long d, long e, long f
#define HOOK(name)                          \
  long hook_##name(WORDS) __asm__(#name); \
  long hook_##name(WORDS)
#define REAL(name)                                            \
  ({                                                          \
    static long (*real)(long, ...);                           \
    real ?: (real = dlsym(RTLD_NEXT, #name));                 \
  })
#define HERE AT_FDCWD
#define REDIRECT(folder, path, use, entry) redirect(folder, (const char **)&(path), use, entry)
#define UNLESS_NOFOLLOW(flags) ((flags) & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW)
#define NEW (CREATE | EXCLUSIVE)

#define WITH_PATH(name, folder, path, use, failure)          \
  HOOK(name) {                                               \
    Entry entry;                                             \
    if (REDIRECT(folder, path, use, &entry)) return failure; \
    return REAL(name)(a, b, c, d, e, f);                     \
  }
#define PATH(name, folder, path, use) WITH_PATH(name, folder, path, use, -1)
#define AND_64(kind, name, ...) kind(name, __VA_ARGS__) kind(name##64, __VA_ARGS__)

AND_64(PATH, open, HERE, a, use_of_flags(b))
AND_64(PATH, openat, a, b, use_of_flags(c))
AND_64(PATH, creat, HERE, a, use_of_flags(O_CREAT | O_TRUNC))
AND_64(PATH, truncate, HERE, a, FOLLOW | WRITE)
AND_64(PATH, statvfs, HERE, a, FOLLOW)
AND_64(PATH, statfs, HERE, a, FOLLOW)
AND_64(WITH_PATH, fopen, HERE, a, use_of_mode((char *)b), 0)
AND_64(WITH_PATH, freopen, HERE, a, use_of_mode((char *)b), 0)
PATH(__open_2, HERE, a, use_of_flags(b))
PATH(__open64_2, HERE, a, use_of_flags(b))
PATH(__openat_2, a, b, use_of_flags(c))
PATH(__openat64_2, a, b, use_of_flags(c))
WITH_PATH(posix_spawn_file_actions_addopen, HERE, c, use_of_flags(d), errno)
PATH(statx, a, b, UNLESS_NOFOLLOW(c))
PATH(access, HERE, a, FOLLOW)
PATH(eaccess, HERE, a, FOLLOW)
PATH(euidaccess, HERE, a, FOLLOW)
PATH(faccessat, a, b, UNLESS_NOFOLLOW(d))
PATH(chdir, HERE, a, FOLLOW)
PATH(readlink, HERE, a, 0)
PATH(readlinkat, a, b, 0)
PATH(getxattr, HERE, a, FOLLOW)
PATH(lgetxattr, HERE, a, 0)
PATH(listxattr, HERE, a, FOLLOW)
PATH(llistxattr, HERE, a, 0)
PATH(setxattr, HERE, a, FOLLOW | WRITE)
PATH(lsetxattr, HERE, a, WRITE)
PATH(removexattr, HERE, a, FOLLOW | WRITE)
PATH(lremovexattr, HERE, a, WRITE)
PATH(chmod, HERE, a, FOLLOW | WRITE)
PATH(fchmodat, a, b, UNLESS_NOFOLLOW(d) | WRITE)
PATH(chown, HERE, a, FOLLOW | WRITE)
PATH(lchown, HERE, a, WRITE)
PATH(fchownat, a, b, UNLESS_NOFOLLOW(e) | WRITE)
PATH(utime, HERE, a, FOLLOW | WRITE)
PATH(utimes, HERE, a, FOLLOW | WRITE)
PATH(lutimes, HERE, a, WRITE)
PATH(utimensat, a, b, UNLESS_NOFOLLOW(d) | WRITE)
PATH(symlink, HERE, b, NEW)
PATH(symlinkat, b, c, NEW)
PATH(mkfifo, HERE, a, NEW)
PATH(mkfifoat, a, b, NEW)
PATH(mknod, HERE, a, NEW)
PATH(mknodat, a, b, NEW)

// Programs that were built on an older C library call the names with an x, which dlsym cannot find.
#define STAT(name, folder, path, result, flags)                           \
  HOOK(name) {                                                            \
    Entry entry;                                                          \
    if (REDIRECT(folder, path, UNLESS_NOFOLLOW(flags), &entry)) return -1; \
    return syscall(SYS_newfstatat, folder, path, result, flags);          \
  }
AND_64(STAT, stat, HERE, a, b, 0)
AND_64(STAT, lstat, HERE, a, b, AT_SYMLINK_NOFOLLOW)
AND_64(STAT, fstatat, a, b, c, d)
AND_64(STAT, __xstat, HERE, b, c, 0)
AND_64(STAT, __lxstat, HERE, b, c, AT_SYMLINK_NOFOLLOW)
AND_64(STAT, __fxstatat, b, c, d, e)

#define TEMPORARY(name, failure)                                            \
  HOOK(name) {                                                              \
    Entry entry;                                                            \
    long path = a;                                                          \
    if (REDIRECT(HERE, path, CREATE | WRITE, &entry)) return failure;       \
    const long result = REAL(name)(path, b, c);                             \
    if (path != a) {                                                        \
      const char *chosen = strrchr((char *)path, '/') + 1;                  \
      strcpy((char *)a + strlen((char *)a) - strlen(chosen), chosen);       \
    }                                                                       \
    return result == path ? a : result;                                     \
  }
AND_64(TEMPORARY, mkstemp, -1)
AND_64(TEMPORARY, mkostemp, -1)
AND_64(TEMPORARY, mkstemps, -1)
AND_64(TEMPORARY, mkostemps, -1)
TEMPORARY(mkdtemp, 0)

// A socket's path is short. One that is too long in the upper layer gets an abstract name instead.
static void set_address(struct sockaddr_un *address, const char *path, bool makes_entry) {
  if (strlen(path) < sizeof address->sun_path) return (void)strcpy(address->sun_path, path);
  unsigned long hash = 14695981039346656037ul;  // FNV-1a
  for (const char *at = path; *at; at++) hash = (hash ^ *at) * 1099511628211ul;
  memset(address->sun_path, 0, sizeof address->sun_path);
  sprintf(address->sun_path + 1, "hvdgluon-%lx", hash);
  if (makes_entry) syscall(SYS_mknodat, HERE, path, S_IFSOCK | 0600, 0);
}

#define SOCKET(name, use)                                                           \
  HOOK(name) {                                                                      \
    Entry entry;                                                                    \
    struct sockaddr_un own = {0};                                                   \
    const char *path = own.sun_path;                                                \
    if (b && (unsigned)c <= sizeof own) memcpy(&own, (void *)b, (unsigned)c);       \
    if (own.sun_family == AF_UNIX && redirect(HERE, &path, use, &entry)) return -1; \
    if (path == own.sun_path) return REAL(name)(a, b, c);                           \
    set_address(&own, path, use == NEW);                                            \
    return REAL(name)(a, &own, sizeof own);                                         \
  }
SOCKET(bind, NEW)
SOCKET(connect, FOLLOW)

// Making, deleting and moving

HOOK(mkdirat) {
  Entry entry;
  if (REDIRECT(a, b, NEW, &entry) || syscall(SYS_mkdirat, a, b, c)) return -1;
  return b == (long)entry.upper && entry.is_below ? make_opaque(entry.upper) : 0;
}

HOOK(unlinkat) {
  Entry entry;
  if (is_on() && find(a, (char *)b, false, &entry)) return -1;
  if (!is_on() || entry.is_shared || !*(char *)b) return syscall(SYS_unlinkat, a, b, c);
  return take_away(&entry, c & AT_REMOVEDIR) ?: hide(&entry);
}

HOOK(linkat) {
  Entry from, to;
  if (REDIRECT(a, b, WRITE | (e & AT_SYMLINK_FOLLOW ? FOLLOW : 0), &from)) return -1;
  return REDIRECT(c, d, NEW, &to) ?: syscall(SYS_linkat, a, b, c, d, e);
}

HOOK(renameat2) {
  Entry from, to;
  const unsigned flags = e;
  if (!is_on()) return syscall(SYS_renameat2, a, b, c, d, flags);
  if (find(a, (char *)b, false, &from) || find(c, (char *)d, false, &to)) return -1;
  if (from.is_shared && to.is_shared) return syscall(SYS_renameat2, a, b, c, d, flags);
  if (from.is_shared || to.is_shared) return FAIL(EXDEV);
  if (flags & ~RENAME_NOREPLACE) return FAIL(EINVAL);
  if (!from.exists) return FAIL(ENOENT);
  if (to.exists && flags) return FAIL(EEXIST);
  if (!strcmp(from.path, to.path)) return 0;
  const bool is_folder = S_ISDIR(from.mode);
  if (prepare_parent(&from) || copy_tree_up(&from)) return -1;
  // A file replaces another in one step, for a reader on another rank.
  const bool is_in_the_way = to.exists && (is_folder || S_ISDIR(to.mode));
  if (is_in_the_way ? take_away(&to, is_folder) : make_room(&to)) return -1;
  if (syscall(SYS_renameat2, HERE, from.upper, HERE, to.upper, 0)) return -1;
  return (is_folder && to.is_below ? make_opaque(to.upper) : 0) ?: hide(&from);
}

HOOK(mkdir) { return hook_mkdirat(HERE, a, b, 0, 0, 0); }
HOOK(unlink) { return hook_unlinkat(HERE, a, 0, 0, 0, 0); }
HOOK(rmdir) { return hook_unlinkat(HERE, a, AT_REMOVEDIR, 0, 0, 0); }
HOOK(link) { return hook_linkat(HERE, a, HERE, b, 0, 0); }
HOOK(rename) { return hook_renameat2(HERE, a, HERE, b, 0, 0); }
HOOK(renameat) { return hook_renameat2(a, b, c, d, 0, 0); }
HOOK(remove) {
  if (!hook_unlink(a, 0, 0, 0, 0, 0)) return 0;
  return errno == EISDIR ? hook_rmdir(a, 0, 0, 0, 0, 0) : -1;
}

// Paths that go back to the script

HOOK(getcwd) {
  char path[PATH_MAX];
  if (!is_on() || syscall(SYS_getcwd, path, PATH_MAX) < 0 || !strip_root(path))
    return REAL(getcwd)(a, b);
  if (b && strlen(path) >= (size_t)b) return errno = ERANGE, 0;
  return (long)strcpy(a ? (char *)a : malloc(b ?: PATH_MAX), path);
}

HOOK(realpath) {
  Entry entry;
  if (REDIRECT(HERE, a, FOLLOW, &entry)) return 0;
  char *path = (char *)REAL(realpath)(a, b);
  if (path && is_on()) strip_root(path);
  return (long)path;
}

// Reading folders

static Listing *listings;
static pthread_mutex_t listings_lock = PTHREAD_MUTEX_INITIALIZER;

static Listing *listing_of(long stream, bool unlinks) {
  if (!listings) return NULL;
  pthread_mutex_lock(&listings_lock);
  Listing **place = &listings;
  while (*place && (*place)->stream != (DIR *)stream) place = &(*place)->next;
  Listing *found = *place;
  if (found && unlinks) *place = found->next;
  pthread_mutex_unlock(&listings_lock);
  return found;
}

static long begin_listing(long stream) {
  Entry entry;
  const int error = errno;
  if (stream && is_on() && !find(dirfd((DIR *)stream), ".", true, &entry) && !entry.is_shared &&
      entry.is_above) {
    Listing *listing = malloc(sizeof *listing);
    *listing = list(&entry), listing->stream = (DIR *)stream;
    pthread_mutex_lock(&listings_lock);
    listing->next = listings, listings = listing;
    pthread_mutex_unlock(&listings_lock);
  }
  errno = error;
  return stream;
}

static long end_listing(long stream) {
  Listing *listing = listing_of(stream, true);
  if (listing) free(listing->records), free(listing);
  return stream;
}

HOOK(opendir) {
  Entry entry;
  return REDIRECT(HERE, a, FOLLOW, &entry) ? 0 : begin_listing(REAL(opendir)(a));
}
HOOK(fdopendir) { return begin_listing(REAL(fdopendir)(a)); }
HOOK(rewinddir) { return REAL(rewinddir)(begin_listing(end_listing(a))); }
HOOK(closedir) { return REAL(closedir)(end_listing(a)); }
HOOK(readdir64) {
  Listing *listing = listing_of(a, false);
  return listing ? (long)next_record(listing) : REAL(readdir64)(a);
}
HOOK(readdir) { return hook_readdir64(a, 0, 0, 0, 0, 0); }

// Starting programs

static size_t count_of(char **env) {
  size_t count = 0;
  while (env && env[count]) count++;
  return count;
}

// A subprocess with an environment of its own still writes privately. An empty root turns that off.
static char **with_settings(char **env, char **copy) {
  size_t count = 0;
  const size_t length = strlen(VARIABLES[0]) + 1;
  for (size_t i = 0; i < count_of(env); i++) {
    if (!strncmp(env[i], settings[0], length) && !env[i][length]) return env;
    bool is_ours = false;
    for (int known = 0; known < VARIABLE_COUNT; known++)
      is_ours |= !strncmp(env[i], settings[known], strlen(VARIABLES[known]) + 1);
    if (!is_ours) copy[count++] = env[i];
  }
  for (int known = 0; known < VARIABLE_COUNT; known++) copy[count++] = settings[known];
  copy[count] = NULL;
  return is_on() ? copy : env;
}

#define START(name, path, env, searches, failure)                           \
  HOOK(name) {                                                              \
    Entry entry;                                                            \
    char *copy[count_of((char **)env) + VARIABLE_COUNT + 1];                \
    const bool is_path = !searches || strchr((char *)path, '/');            \
    if (is_path && REDIRECT(HERE, path, FOLLOW, &entry)) return failure;    \
    env = (long)with_settings((char **)env, copy);                          \
    return REAL(name)(a, b, c, d, e, f);                                    \
  }
START(execve, a, c, false, -1)
START(execvpe, a, c, true, -1)
START(posix_spawn, b, f, false, errno)
START(posix_spawnp, b, f, true, errno)
HOOK(execv) { return hook_execve(a, b, (long)environ, 0, 0, 0); }
HOOK(execvp) { return hook_execvpe(a, b, (long)environ, 0, 0, 0); }

// The loader looks for a library's neighbours by its caller's address, so the last call must be a
// jump. That needs the path outside this function's stack.
__attribute__((noinline)) static long library_path(long path) {
  static __thread Entry *entry;
  if (!path || !strchr((char *)path, '/') || strchr((char *)path, '$')) return path;
  entry = entry ?: malloc(sizeof *entry);
  REDIRECT(HERE, path, FOLLOW, entry);
  return path;
}
HOOK(dlopen) { return REAL(dlopen)(library_path(a), b); }
