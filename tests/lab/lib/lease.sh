# shellcheck shell=bash
# For scripts that borrow the lab for their whole run and give it back however they end.

give_back() {
  local code=$?
  trap '' INT TERM HUP
  if [[ -n ${child:-} ]]; then
    kill -INT "$child" 2>/dev/null || true
    wait "$child" || true
  fi
  if [[ ${LAB_KEEP:-} == 1 ]]; then
    ! is_up || say "the lab is still up; end it with: $(down_command)"
  else
    "$HERE/lab" down
  fi
  exit "$code"
}

borrow_lab() {
  open_state
  claim
  [[ ${LAB_KEEP:-} == 1 ]] || require_free
  trap give_back EXIT
  trap 'exit 130' INT
  trap 'exit 143' TERM HUP
}

# bash holds back its traps while a command runs in the foreground, but not during wait.
interruptibly() {
  local code=0
  env --default-signal=INT "$@" <&0 &
  child=$!
  wait "$child" || code=$?
  child=
  return "$code"
}
